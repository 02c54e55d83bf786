"""A simulated NVIDIA GPU, on which the CUDA path runs without a real one. docs/gpu.md says what it can show.

It patches torch irreversibly, so each use gets its own process.
"""

import os
import pickle
import re
import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support import forking


class GPU(NamedTuple):
    """A GPU's properties, taken from NVIDIA's data sheets so that they check the package's own table."""

    capability: tuple[int, int]
    processors: int
    memory_gib: float
    shared_memory: int  # the most bytes that one block may ask for
    threads: int  # of one processor


GPUS = {
    "t4": GPU((7, 5), 40, 14.7, 65_536, 1024),
    "a100": GPU((8, 0), 108, 79.2, 166_912, 2048),
    "a10g": GPU((8, 6), 80, 22, 101_376, 1536),
    "l4": GPU((8, 9), 58, 22, 101_376, 1536),
    "h100": GPU((9, 0), 132, 79.2, 232_448, 2048),
    "rtx5090": GPU((12, 0), 170, 31.3, 101_376, 1536),
}
NEEDS = "the simulated GPU needs g++, triton and the CPU build of torch 2.13"


def is_possible():
    return bool(shutil.which("g++") and find_spec("triton") and re.fullmatch(r"2\.13\.\d+\+cpu", version("torch")))


def with_numbers(gpu, function, /, *arguments, **named):
    """Calls `function` with a simulated GPU that computes: operators on the CPU, kernels in Triton's interpreter."""
    return _call(gpu, "numbers", function, arguments, named)


def with_shapes(gpu, function, /, *arguments, **named):
    """Calls `function` with a simulated GPU whose tensors have no data, so that a model of any size fits."""
    return _call(gpu, "shapes", function, arguments, named)


def on_gpu(gpu, function, /, *arguments, **named):
    """Calls `function` with this machine's GPU if it has one, and otherwise with a simulated GPU that computes."""
    import torch

    if torch.cuda.is_available():
        return _call_here(function, *arguments, **named)
    return with_numbers(gpu, function, *arguments, **named)


def checks_kernels(function):
    """Marks a function in which runs compare their tuned kernels with the plain ones, as they do on a real GPU.

    Other functions skip that, so that a fallback cannot hide a wrong kernel from their tests.
    """
    function.checks_kernels = True
    return function


def _call_here(function, /, *arguments, **named):
    unchecked = mock.patch("torchtune_neuron.backends.gpu.GPU.has_tuned_kernels", return_value=False)
    with nullcontext() if hasattr(function, "checks_kernels") else unchecked:
        return function(*arguments, **named)


def _call(gpu, mode, function, arguments, named):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((_call_here, (function, *arguments), named)))
        variables = os.environ | forking.VARIABLES
        command = [
            forking.python(("torch",)),
            "-m",
            __name__,
            gpu,
            mode,
            file.name,
        ]  # dynamo must load after the patches
        done = subprocess.run(command, capture_output=True, text=True, timeout=1500, env=variables)
        assert done.returncode == 0, done.stderr[-6000:]
        return pickle.loads(Path(file.name).read_bytes())
