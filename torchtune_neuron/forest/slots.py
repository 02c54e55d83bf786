"""Indexing for a forest's slots: finding their ancestors, and mapping between all slots and the targets' slots."""

import numpy as np
import torch
from torch import Tensor


def visible(queries: Tensor, keys: Tensor, subtree_end: Tensor) -> Tensor:
    """Whether each key is an ancestor of each query, or the query itself. `subtree_end` has a value for each key.

    In a layer that sees ahead, pass each key's `span_start` as `keys`.
    """
    return (keys <= queries) & (queries < subtree_end)


def end_to_end(slots: Tensor) -> Tensor:
    """Flattens slot numbers, [b, n], into the numbers that they have once the rows are laid end to end."""
    return (slots + torch.arange(len(slots))[:, None] * slots.shape[1]).flatten()


def reach_of(span_start: np.ndarray) -> np.ndarray:
    """Returns, for each query of a layer that sees ahead, one past the last key that it or an earlier query sees."""
    earliest_from_here = np.minimum.accumulate(span_start[::-1])[::-1]
    return np.searchsorted(earliest_from_here, np.arange(len(span_start)), "right")


def parents_of(positions: np.ndarray) -> np.ndarray:
    """Returns each slot's parent, or -1 for a root.

    In depth-first order, the parent is the latest earlier slot whose depth is one less.
    """
    parents = np.arange(-1, len(positions) - 1)
    path = np.full(positions.max() + 2, -1)  # the slot at each depth; the last entry is the roots' parent
    starts = np.flatnonzero(np.diff(positions, prepend=-2) != 1).tolist()
    for start, end in zip(starts, [*starts[1:], len(positions)], strict=True):
        depth = positions[start]
        parents[start] = path[depth - 1]
        path[depth : depth + end - start] = np.arange(start, end)
    return parents


def select(x: Tensor, slots: Tensor) -> Tensor:
    """Gathers `x`, [b, n, hidden], at `slots`, [b, m]."""
    return x.index_select(1, slots[0]) if len(x) == 1 else x.gather(1, slots[..., None].expand(-1, -1, x.shape[-1]))


def last_target_at(slots: Tensor, width: int) -> Tensor:
    """Returns, for each of `width` slots, the index of the last target that it predicts, or 0 if it predicts none."""
    targets = torch.arange(slots.shape[1], device=slots.device).expand_as(slots)
    return slots.new_zeros(len(slots), width).scatter_reduce(1, slots, targets, "amax")
