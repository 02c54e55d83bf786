"""Splits a step's samples into passes (micro-batches). This only schedules work: no split changes the result."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from torchtune_neuron.forest.forest import Shape
from torchtune_neuron.forest.sample import Sample, TokenSequence, images_before, shared_length, shared_lengths
from torchtune_neuron.images import Image


def tree_size(sequences: Sequence[TokenSequence], most_runs: int | None = None) -> int:
    """Returns the number of slots that sequences need once their prefixes are merged."""
    keys = sorted((sequence.keys for sequence in sequences), key=np.ndarray.tobytes)
    return sum(map(len, keys)) - sum(shared_lengths(keys, most_runs))


def widest(samples: Sequence[Sample]) -> int:
    return max((len(sequence.inputs) for sample in samples for sequence in sample.sequences), default=0)


def slots_needed(samples: Sequence[Sample], *, share: bool = True, most_runs: int | None = None) -> int:
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    return tree_size(sequences, most_runs) if share else len(sequences) * widest(samples)


def distinct_images(samples: Sequence[Sample]) -> list[Image]:
    """Returns each image that a pass of these samples encodes, once."""
    sequences = (sequence for sample in samples for sequence in sample.sequences if sequence.images)
    placed = (each for sequence in sequences for each in images_before(sequence.images, len(sequence.inputs)))
    return list({each.image.key: each.image for each in placed}.values())


def trained_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sequence.targets) for sample in samples for sequence in sample.sequences)


def cut_into_passes(
    samples: Sequence[Sample], limit: int, ranks: int = 1, *, share: bool = True, room: Shape | None = None
) -> list[list[Sample]]:
    """Splits samples into the fewest passes of at most `limit` slots, keeping the largest pass as small as possible.

    Every rank gets the same number of passes. Pass `i` belongs to rank `i % ranks`, and may be empty. Without `share`,
    each sequence takes a padded row. `room` is the static shape that every pass must fit, if there is one.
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
    """Splits samples into passes that fit the static shape `room`, for forests that are limited to `most_runs`.

    Under that limit, the slots that a sample needs depend on all the samples before it in its pass.
    """
    waiting, passes = sorted(samples, key=lambda sample: sample.sequences[0].keys.tobytes()), []

    def overflows(count: int) -> bool:
        taken = waiting[:count]
        return trained_tokens(taken) > room.targets or slots_needed(taken, most_runs=most_runs) > room.slots

    while waiting:
        count = max(1, bisect_left(range(1, min(len(waiting), room.targets) + 1), True, key=overflows))
        passes.append(waiting[:count])
        del waiting[:count]
    return passes + [[] for _ in range(-len(passes) % ranks)]


def _dealt(passes: list[list[Sample]], ranks: int, share: bool) -> list[list[Sample]]:
    """Orders passes for the ranks.

    Passes that run at the same time get similar sizes. Reversing every second round evens out the ranks' totals.
    """
    by_size = sorted(passes, key=lambda samples: -slots_needed(samples, share=share))
    rounds = [by_size[start : start + ranks] for start in range(0, len(passes), ranks)]
    for side_by_side in rounds[1::2]:
        side_by_side.reverse()
    return [samples for side_by_side in rounds for samples in side_by_side]


@dataclass
class _Cutter:
    """Splits a list of samples greedily. A sample costs `alone` slots if it starts a pass, and otherwise `joined`."""

    ordered: list[Sample]
    alone: list[int]
    joined: Callable[[int, int], int]  # takes a sample's index, and the index of the first sample in its pass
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
    """Packs samples first-fit, largest first, ignoring their sorted order.

    This assumes only that they share the prefix common to all samples, but it leaves smaller gaps.
    """
    common = shared_length(cut.ordered[0].sequences[0].keys, cut.ordered[-1].sequences[0].keys)
    passes: list[list[Sample]] = [[] for _ in cut.ordered]
    free = np.tile([limit - common, cut.most_targets], (len(passes), 1))  # slots and targets
    for size, sample in sorted(zip(cut.alone, cut.ordered, strict=True), key=lambda pair: -pair[0]):
        needs = size - common, trained_tokens([sample])
        index = np.argmax((free[:, 0] >= needs[0]) & (free[:, 1] >= needs[1]))
        free[index] -= needs
        passes[index].append(sample)
    return list(filter(None, passes))


def _tree_cutter(samples: Sequence[Sample], room: Shape | None) -> _Cutter:
    # Sorting makes samples with a common prefix neighbours, so few splits fall inside a tree.
    ordered = sorted(samples, key=lambda sample: sample.sequences[0].keys.tobytes())
    alone = [tree_size(sample.sequences) for sample in ordered]
    shared = [0] + [shared_length(a.sequences[0].keys, b.sequences[0].keys) for a, b in pairwise(ordered)]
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
    """Joins sequences into rows for `packing: concat`. Longest first, each goes into the first row that has room."""
    rows: list[list[TokenSequence]] = []
    room = np.full(sum(len(sample.sequences) for sample in samples), row_length)
    for sequence in sorted((seq for sample in samples for seq in sample.sequences), key=lambda s: -len(s.tokens)):
        row = int(np.argmax(room >= len(sequence.tokens)))
        room[row] -= len(sequence.tokens)
        if row == len(rows):
            rows.append([])
        rows[row].append(sequence)
    return [Sample([_joined(row)], index) for index, row in enumerate(rows)]


def _joined(sequences: Sequence[TokenSequence]) -> TokenSequence:
    starts = accumulate((len(sequence.tokens) for sequence in sequences), initial=0)
    images = [each.shifted(start) for seq, start in zip(sequences, starts, strict=False) for each in seq.images]
    tokens, weights = np.concatenate([s.tokens for s in sequences]), np.concatenate([s.weights for s in sequences])
    return TokenSequence(tokens, weights, images=tuple(images))
