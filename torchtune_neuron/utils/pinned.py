"""Pinned host memory, which a GPU can read and write while it computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT, _LARGEST_SHARED_SLAB = 512, 1 << 31


def pinned_bytes(size: int) -> int:
    """Returns the memory that a pinned block of `size` bytes takes. torch rounds each one up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


def slab_layout(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Packs blocks into slabs whose sizes are powers of two, so that torch's rounding wastes little.

    Returns the size of each slab, and for each block the index of its slab and its offset there.
    """
    aligned = [max(1, -(-size // _ALIGNMENT)) * _ALIGNMENT for size in sizes]
    slabs: list[int] = []
    used: list[int] = []
    places, remaining = [(0, 0)] * len(sizes), sum(aligned)
    for index in sorted(range(len(sizes)), key=lambda index: -aligned[index]):
        size = aligned[index]
        slab = next((slab for slab, taken in enumerate(used) if taken + size <= slabs[slab]), len(slabs))
        if slab == len(slabs):
            fillable = 1 << (remaining.bit_length() - 1)
            slabs.append(max(pinned_bytes(size), min(fillable, _LARGEST_SHARED_SLAB)))
            used.append(0)
        places[index] = slab, used[slab]
        used[slab] += size
        remaining -= size
    return slabs, places


def try_to_pin(shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
    """Returns an empty pinned tensor, or None if the system's separate limit on pinned memory is reached."""
    try:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError:
        return None


def pinned_like(tensors: Sequence[Tensor]) -> tuple[list[Tensor], int]:
    """Allocates host tensors with these shapes and dtypes, in shared pinned slabs.

    Also returns how many bytes the system refused to pin. Those are in ordinary memory.
    """
    sizes, places = slab_layout([tensor.nbytes for tensor in tensors])
    slabs, unpinned = [], 0
    for size in sizes:
        if (slab := try_to_pin((size,), torch.uint8)) is None:
            slab, unpinned = torch.empty(size, dtype=torch.uint8, device="cpu"), unpinned + size
        slabs.append(slab.untyped_storage())
    return [_part_of(slabs[slab], offset, like) for like, (slab, offset) in zip(tensors, places, strict=True)], unpinned


def _part_of(slab: torch.UntypedStorage, offset: int, like: Tensor) -> Tensor:
    """Returns a tensor in a slab. Unlike a view, it has its own version counter."""
    strides = torch.empty(like.shape, device="meta").stride()
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(slab, offset // like.itemsize, like.shape, strides)
