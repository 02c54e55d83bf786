"""Cuts a step's samples into passes. This is scheduling only: no cut changes the result."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from torchtune_neuron.forest.forest import Shape
from torchtune_neuron.forest.sample import Sample, TokenSequence, shared_length, shared_lengths


def tree_size(sequences: Sequence[TokenSequence], most_runs: int | None = None) -> int:
    """The slots that sequences need once their prefixes are merged."""
    inputs = sorted((sequence.inputs for sequence in sequences), key=np.ndarray.tobytes)
    return sum(map(len, inputs)) - sum(shared_lengths(inputs, most_runs))


def widest(samples: Sequence[Sample]) -> int:
    return max((len(sequence.inputs) for sample in samples for sequence in sample.sequences), default=0)


def slots_needed(samples: Sequence[Sample], *, share: bool = True, most_runs: int | None = None) -> int:
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    return tree_size(sequences, most_runs) if share else len(sequences) * widest(samples)


def trained_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sequence.targets) for sample in samples for sequence in sample.sequences)


def cut_into_passes(
    samples: Sequence[Sample], limit: int, ranks: int = 1, *, share: bool = True, room: Shape | None = None
) -> list[list[Sample]]:
    """The fewest passes of at most `limit` slots, as many for each rank, with the largest as small as can be.

    Pass `i` belongs to rank `i % ranks`, and may be empty. Without `share`, each sequence takes a padded row.
    Every pass fits in `room`, where all are padded to one shape.
    """
    cut = _tree_cutter(samples, room) if share else _row_cutter(samples, room)
    limit = max(limit, max(cut.alone))
    count = -(-len(cut.starts(limit)) // ranks) * ranks
    if room and share and count > ranks and len(tight := _first_fit(cut, limit)) <= count - ranks:
        return tight + [[] for _ in range(-len(tight) % ranks)]
    if count > 1:
        limits = range(max(cut.alone), limit + 1)
        limit = limits[bisect_left(limits, True, key=lambda tried: len(cut.starts(tried)) <= count)]
    passes = [cut.ordered[start:end] for start, end in pairwise([*cut.starts(limit), len(samples)])]
    passes += [[] for _ in range(count - len(passes))]
    return _dealt(passes, ranks, share) if 1 < ranks < count and room is None else passes


def cut_within_runs(samples: Sequence[Sample], ranks: int, room: Shape, most_runs: int) -> list[list[Sample]]:
    """Cuts passes of one shape for forests of few runs, in which a sample's cost depends on all that precede it."""
    waiting, passes = sorted(samples, key=lambda sample: sample.sequences[0].inputs.tobytes()), []

    def overflows(count: int) -> bool:
        taken = waiting[:count]
        return trained_tokens(taken) > room.targets or slots_needed(taken, most_runs=most_runs) > room.slots

    while waiting:
        count = max(1, bisect_left(range(1, min(len(waiting), room.targets) + 1), True, key=overflows))
        passes.append(waiting[:count])
        del waiting[:count]
    return passes + [[] for _ in range(-len(passes) % ranks)]


def _dealt(passes: list[list[Sample]], ranks: int, share: bool) -> list[list[Sample]]:
    """Deals passes to ranks.

    Passes that run side by side get like sizes. Dealing them back and forth evens out the ranks' totals.
    """
    by_size = sorted(passes, key=lambda samples: -slots_needed(samples, share=share))
    rounds = [by_size[start : start + ranks] for start in range(0, len(passes), ranks)]
    return [each for number, side_by_side in enumerate(rounds) for each in side_by_side[:: -1 if number % 2 else 1]]


@dataclass
class _Cutter:
    """Greedy cuts of a list, where a sample costs `alone` at the start of a pass and `joined` after it."""

    ordered: list[Sample]
    alone: list[int]
    joined: Callable[[int, int], int]  # of its index and that of the first in its pass
    most_targets: float = math.inf

    def __post_init__(self) -> None:
        self._targets_before = [0, *accumulate(trained_tokens([sample]) for sample in self.ordered)]

    def starts(self, limit: int) -> list[int]:
        starts, size = [0], self.alone[0]
        for index in range(1, len(self.alone)):
            size += self.joined(index, starts[-1])
            if size > limit or self._targets_before[index + 1] - self._targets_before[starts[-1]] > self.most_targets:
                starts.append(index)
                size = self.alone[index]
        return starts


def _first_fit(cut: _Cutter, limit: int) -> list[list[Sample]]:
    """Packs samples largest first, in any order.

    It counts only on the prefix that all share, but leaves smaller gaps.
    """
    common = shared_length(cut.ordered[0].sequences[0].inputs, cut.ordered[-1].sequences[0].inputs)
    passes: list[list[Sample]] = [[] for _ in cut.ordered]
    free = np.tile([limit - common, cut.most_targets], (len(passes), 1))  # slots and targets
    for size, sample in sorted(zip(cut.alone, cut.ordered, strict=True), key=lambda each: -each[0]):
        needs = size - common, trained_tokens([sample])
        index = np.argmax((free[:, 0] >= needs[0]) & (free[:, 1] >= needs[1]))
        free[index] -= needs
        passes[index].append(sample)
    return list(filter(None, passes))


def _tree_cutter(samples: Sequence[Sample], room: Shape | None) -> _Cutter:
    # Sorted, samples with a common prefix are neighbours, so few cuts fall inside a tree.
    ordered = sorted(samples, key=lambda sample: sample.sequences[0].inputs.tobytes())
    alone = [tree_size(sample.sequences) for sample in ordered]
    shared = [0] + [shared_length(a.sequences[0].inputs, b.sequences[0].inputs) for a, b in pairwise(ordered)]
    return _Cutter(
        ordered, alone, lambda index, start: alone[index] - shared[index], room.targets if room else math.inf
    )


def _row_cutter(samples: Sequence[Sample], room: Shape | None) -> _Cutter:
    # The first sample of a pass is its longest, and every row is padded to it.
    ordered = sorted(samples, key=lambda sample: widest([sample]), reverse=True)
    widths = [room.slots if room else widest([sample]) for sample in ordered]
    rows = [len(sample.sequences) for sample in ordered]
    alone = [width * count for width, count in zip(widths, rows, strict=True)]
    return _Cutter(ordered, alone, lambda index, start: rows[index] * widths[start])


def concatenate(samples: Sequence[Sample], row_length: int) -> list[Sample]:
    """Joins sequences into rows for `packing: concat`. Each, longest first, goes into the first row with room."""
    rows: list[list[TokenSequence]] = []
    room = np.full(sum(len(sample.sequences) for sample in samples), row_length)
    for sequence in sorted((each for sample in samples for each in sample.sequences), key=lambda s: -len(s.tokens)):
        row = int(np.argmax(room >= len(sequence.tokens)))
        room[row] -= len(sequence.tokens)
        rows += [[]] * (row == len(rows))
        rows[row].append(sequence)
    joined = [(np.concatenate([s.tokens for s in row]), np.concatenate([s.weights for s in row])) for row in rows]
    return [Sample([TokenSequence(tokens, weights)], index) for index, (tokens, weights) in enumerate(joined)]
