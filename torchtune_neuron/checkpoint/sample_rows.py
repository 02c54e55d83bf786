"""A few of a run's rows, stored as token ids, on which an export measures what quantization changes.

They are stored, because the run's data may have moved, and reading it again could run code or reach the network.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from torchtune_neuron.forest import TokenSequence
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.files import atomic_file

MOST_ROWS = 64
_MOST_TARGETS, _MOST_TOKENS, _LONGEST = 4096, 65536, 8192
_FORMAT = "1"


def write_sample(file: Path, sequences: Iterable[TokenSequence], origin: str) -> None:
    """Stores the first text-only sequences, up to the limits. One without trained tokens is a prompt to answer."""
    tensors: dict[str, np.ndarray] = {}
    targets = tokens = 0
    for sequence in (each for each in sequences if not each.images and len(each.tokens) <= _LONGEST):
        is_trained = sequence.weights > 0
        tensors[str(len(tensors))] = np.stack([sequence.tokens, is_trained]).astype(np.int32)
        targets, tokens = targets + int(is_trained.sum()), tokens + len(is_trained)
        if len(tensors) == MOST_ROWS or targets >= _MOST_TARGETS or tokens >= _MOST_TOKENS:
            break
    with atomic_file(file) as partial:
        partial.write_bytes(save(tensors, {"format_version": _FORMAT, "origin": origin}))


def read_sample(file: Path) -> tuple[list[TokenSequence], str]:
    """Returns the stored sequences, if there are any, and what kind of rows they are."""
    if not file.is_file():
        return [], ""
    try:
        with safe_open(file, "np") as stored:
            metadata = stored.metadata() or {}
            rows = [stored.get_tensor(name) for name in sorted(stored.keys(), key=int)[:MOST_ROWS]]
        if metadata.get("format_version") == _FORMAT:
            return [TokenSequence(ids, trained.astype(np.float32)) for ids, trained in rows], metadata["origin"]
    except (OSError, SafetensorError, ValueError, KeyError):
        pass
    log.warning(f"{file} is damaged, or is from a later release, so it is not used.")
    return [], ""
