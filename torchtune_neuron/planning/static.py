"""Chooses one shape for all passes of a run, for devices that compile a program for each shape."""

import math
from dataclasses import replace

import numpy as np

from torchtune_neuron.forest.forest import Shape
from torchtune_neuron.forest.packing import Packer
from torchtune_neuron.forest.passes import trained_tokens
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.modules import Architecture
from torchtune_neuron.planning.workload import Workload

SLOT_MULTIPLE, _TARGET_MULTIPLE = 512, 128  # the tile sizes of the flash kernel and of the matrix engine
_FLASH_MOST_HEADS, _FLASH_WIDEST_HEAD = 512, 128


def shapes(packer: Packer, workload: Workload, most_slots: int, tensor_degree: int) -> list[Packer]:
    """Returns a packer for each shape of up to `most_slots`, and always one that fits the largest sample."""
    multiple = math.lcm(SLOT_MULTIPLE, tensor_degree)
    if packer.merges_prefixes:
        least = _rounded_up(workload.largest_tree_within(packer.most_runs), multiple)
        sizes = [(1, slots) for slots in range(least, max(least, most_slots) + 1, multiple)]
    else:
        width = _rounded_up(workload.widest_row(packer.packing), multiple)
        least = 1 if packer.packing == "concat" else workload.most_sequences
        sizes = [(rows, width) for rows in range(least, max(least, most_slots // width) + 1)]
    return [_with_shape(packer, workload, rows, slots) for rows, slots in sizes]


def reaches_flash_kernel(packer: Packer, model: Architecture, tensor_degree: int) -> bool:
    assert packer.shape is not None
    rows, slots = packer.shape[:2]
    return bool(packer.most_runs) or (
        not packer.merges_prefixes
        and not any(spec.cap for spec in model.attentions)
        and all(window is None or window >= slots for window in model.windows)
        and all(spec.head_dim <= _FLASH_WIDEST_HEAD for spec in model.attentions)
        and rows * model.num_heads // tensor_degree <= _FLASH_MOST_HEADS
    )


def _with_shape(packer: Packer, workload: Workload, rows: int, slots: int) -> Packer:
    if not packer.merges_prefixes:
        most = slots if packer.packing == "concat" else min(slots, _rounded_up(workload.most_trained, _TARGET_MULTIPLE))
        return replace(packer, tokens_per_pass=rows * slots, shape=Shape(rows, slots, most, rows, rows))
    packer = replace(packer, tokens_per_pass=slots)
    passes: list[list[Sample]] = [samples for step in workload.steps for samples in packer.pack(step).passes]
    # Leave room for slightly more targets than any measured pass has. A pass with even more is split in two.
    seen = np.max([trained_tokens(samples) for samples in passes]) * 1.03
    most = _rounded_up(max(seen, workload.most_trained), _TARGET_MULTIPLE)
    return replace(packer, shape=Shape(1, slots, most, most, most))  # every sequence has a target


def _rounded_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
