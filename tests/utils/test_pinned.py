"""Pinned memory is asked for in sizes that torch does not round up."""

import random
from itertools import pairwise
from unittest import mock

import pytest
import torch

from torchtune_neuron.utils import pinned
from torchtune_neuron.utils.pinned import pinned_bytes, pinned_like, slab_layout


def test_a_pinned_block_takes_the_next_power_of_two():
    assert [pinned_bytes(size) for size in (0, 1, 3, 4096, 4097)] == [0, 1, 4, 4096, 8192]


@pytest.mark.parametrize("seed", range(3))
def test_blocks_in_slabs_do_not_overlap_and_waste_little(seed):
    draw = random.Random(seed)
    sizes = [draw.randrange(1 << draw.randrange(8, 29)) for _ in range(500)]
    slabs, places = slab_layout(sizes)
    assert slabs == [pinned_bytes(size) for size in slabs]
    assert sum(slabs) < 1.05 * sum(sizes) < sum(map(pinned_bytes, sizes))
    for index, room in enumerate(slabs):
        spans = sorted((at, at + size) for (slab, at), size in zip(places, sizes, strict=True) if slab == index)
        assert all(end <= start for (_, end), (start, _) in pairwise([*spans, (room, None)]))


def test_memory_that_cannot_be_pinned_is_ordinary_memory_and_is_reported():
    like = [torch.empty(3, 5), torch.empty(700, dtype=torch.uint8), torch.empty(2, 9, dtype=torch.bfloat16)]
    with mock.patch.object(pinned, "try_to_pin", return_value=None):
        tensors, unpinned = pinned_like(like)
    for number, tensor in enumerate(tensors):
        tensor.fill_(number)
    assert unpinned == 2048
    for number, (tensor, model) in enumerate(zip(tensors, like, strict=True)):
        torch.testing.assert_close(tensor, torch.full_like(model, number))
