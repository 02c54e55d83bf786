"""A pretended NVIDIA card, on which the CUDA path runs without a GPU. docs/gpu.md says what it can and cannot show.

It changes torch for good, so each use gets a process of its own.
"""

import os
import pickle
import re
import shutil
import subprocess
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tests.support import forking


class Card(NamedTuple):
    """From NVIDIA's data sheets, and not from the product's own table."""

    capability: tuple[int, int]
    processors: int
    memory_gib: float
    shared_memory: int  # the most bytes that one block may ask for
    threads: int  # of one processor


CARDS = {
    "t4": Card((7, 5), 40, 14.7, 65_536, 1024),
    "a100": Card((8, 0), 108, 79.2, 166_912, 2048),
    "a10g": Card((8, 6), 80, 22, 101_376, 1536),
    "l4": Card((8, 9), 58, 22, 101_376, 1536),
    "h100": Card((9, 0), 132, 79.2, 232_448, 2048),
    "rtx5090": Card((12, 0), 170, 31.3, 101_376, 1536),
}
NEEDS = "the pretended card needs g++, triton and the CPU build of torch 2.13"


def is_possible():
    return bool(shutil.which("g++") and find_spec("triton") and re.fullmatch(r"2\.13\.\d+\+cpu", version("torch")))


def with_numbers(card, function, /, *arguments, **named):
    """Calls `function` beside a card that computes: operators on the CPU, and Triton's kernels in its interpreter."""
    return _call(card, "numbers", function, arguments, named)


def with_shapes(card, function, /, *arguments, **named):
    """Calls `function` beside a card whose tensors hold no data, so that a model of any size fits."""
    return _call(card, "shapes", function, arguments, named)


def on_gpu(card, function, /, *arguments, **named):
    """Calls `function` beside this machine's GPU, if it has one, and otherwise beside a card that computes."""
    import torch

    if torch.cuda.is_available():
        return function(*arguments, **named)
    return with_numbers(card, function, *arguments, **named)


def _call(card, mode, function, arguments, named):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((function, arguments, named)))
        variables = os.environ | forking.VARIABLES
        command = [forking.python(("torch",)), "-m", __name__, card, mode, file.name]  # dynamo comes after the card
        done = subprocess.run(command, capture_output=True, text=True, timeout=1500, env=variables)
        assert done.returncode == 0, done.stderr[-6000:]
        return pickle.loads(Path(file.name).read_bytes())
