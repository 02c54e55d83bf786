"""Cuts a forest into chunks for a recurrent rule, on the host.

A chunk is a range of consecutive slots, which may contain several branches. It starts from the state of their lowest
common ancestor, and first recomputes the few slots between that ancestor and its own first slot. Short branches can
therefore share a chunk, and need no initial state of their own. A "place" is a position within the chunks.
"""

from typing import NamedTuple

import numpy as np

CHUNK = 64


class Cut(NamedTuple):
    """A forest's chunks, sorted by level. Each chunk starts from a state in a chunk of the previous level."""

    slots: np.ndarray  # [chunks, CHUNK]; padding repeats the last slot
    ends: np.ndarray  # [chunks, CHUNK] one past each place's last descendant in its chunk
    place_of: np.ndarray  # [slots] each slot's place in the flattened chunks, ignoring places where it is recomputed
    entries: np.ndarray  # [chunks] the place whose state each chunk starts from; -1 for a zero state
    levels: list[int]  # the number of chunks at each level


def cut_into_chunks(positions: np.ndarray, parents: np.ndarray, size: int = CHUNK) -> Cut:
    place_of = np.zeros(len(positions), np.int64)
    chunks: list[np.ndarray] = []
    levels: list[int] = []
    entries, start = [], 0
    while start < len(positions):
        again = positions[start] - np.minimum.accumulate(positions[start : start + size])
        count = int((again + np.arange(len(again)) < size).sum())
        above = [parents[start]]
        for _ in range(again[count - 1]):
            above.append(parents[above[-1]])
        entry = above.pop()
        slots = np.array([*reversed(above), *range(start, start + count)])
        place_of[start : start + count] = len(chunks) * size + np.arange(len(above), len(slots))
        entries.append(place_of[entry] if entry >= 0 else -1)
        levels.append(levels[entries[-1] // size] + 1 if entry >= 0 else 0)
        chunks.append(np.pad(slots, (0, size - len(slots)), "edge"))
        start += count
    order = np.argsort(levels, kind="stable")
    moved = np.r_[(np.argsort(order)[:, None] * size + np.arange(size)).flatten(), -1]
    depths = positions[table := np.stack(chunks)[order]]
    # A place's subtree ends at the first later place that is no deeper.
    closes = np.triu(depths[:, None, :] <= depths[:, :, None], 1)
    ends = np.where(closes.any(2), closes.argmax(2), size)
    return Cut(table, ends, moved[place_of], moved[np.array(entries)[order]], np.bincount(levels).tolist())
