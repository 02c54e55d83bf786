"""The one batch format: sequences merged into prefix trees and laid out depth first.

Key `k` is visible to query `q` when `k <= q < subtree_end[k]`, so every token sees just its own sequence's past.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.forest.sample import Sample, TokenSequence, shared_lengths


class Targets(NamedTuple):
    """The tokens to predict, each field `[b, m]`. Padding has weight 0."""

    slot: Tensor  # the place in the row to predict from
    token: Tensor
    weight: Tensor
    sequence: Tensor  # index into `Forest.answer_of`


@dataclass(frozen=True, eq=False)
class Forest:
    tokens: Tensor  # [b, n]
    positions: Tensor  # [b, n] depth in the tree, which is the RoPE position
    subtree_end: Tensor  # [b, n] one past the token's last descendant
    targets: Targets
    samples: Tensor  # [s] each sample's index in its dataset; -1 for padding
    answer_of: Tensor  # [sequences] twice its sample's place in `samples`, plus 1 on the rejected side of a pair
    is_causal: bool = False  # each row is one sequence, so attention needs no mask
    attention: Any = None  # how attention runs over this forest; a backend sets it
    paths: Any = None  # the same for recurrent layers
    values: Mapping[str, Tensor] = field(default_factory=dict)  # the sequences', [b, m], and the samples', [s]

    def sum_by_answer(self, values: Tensor) -> Tensor:
        """Sums a value for each target, `[b, m]`, by its weight into `[s, 2]`: the chosen and the rejected side."""
        answers = self.answer_of[self.targets.sequence.flatten()]
        sums = values.new_zeros(2 * len(self.samples)).index_add(0, answers, (values * self.targets.weight).flatten())
        return sums.view(-1, 2)

    def map(self, move: Callable[[Tensor], Tensor]) -> "Forest":
        moved = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        values = {name: move(value) for name, value in self.values.items()}
        return replace(self, targets=Targets(*map(move, self.targets)), values=values, **moved)  # type: ignore[arg-type]


class Shape(NamedTuple):
    rows: int
    slots: int
    targets: int
    samples: int
    sequences: int


def build_forest(
    samples: Sequence[Sample],
    *,
    share: bool = True,
    pad: Callable[[Shape], Shape] = lambda shape: shape,
    like: Sample | None = None,
    most_runs: int | None = None,
) -> Forest:
    """One row of trees, or without `share` a row for each sequence. `pad` may enlarge the shape that it is given.

    `like` is a sample with the same `values`, for a forest that may be empty. With `most_runs`, no slot's ancestors
    lie in more runs of neighbouring slots than that.
    """
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    answers = [2 * place + each.rejected for place, sample in enumerate(samples) for each in sample.sequences]
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].inputs.tobytes())
    groups = [order] if share else [[index] for index in order]
    rows = [_lay_out(sequences, group, most_runs) for group in groups]
    widest = [max((len(row[column]) for row in rows), default=0) for column in (0, -1)]
    shape = pad(Shape(*(max(1, size) for size in (len(rows), *widest, len(samples), len(sequences)))))

    def stacked(column: int, width: int, dtype: type) -> np.ndarray:
        table: np.ndarray = np.zeros((shape.rows, width), dtype)
        for line, row in zip(table, rows, strict=False):
            line[: len(row[column])] = row[column]
        return table

    tokens, positions, ends = (stacked(column, shape.slots, np.int64) for column in range(3))
    ends = np.maximum(ends, np.arange(1, shape.slots + 1))  # padding sees only itself
    targets = (stacked(column, shape.targets, np.float32 if column == 5 else np.int64) for column in range(3, 7))
    return Forest(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(positions),
        subtree_end=torch.from_numpy(ends),
        targets=Targets(*map(torch.from_numpy, targets)),
        samples=torch.tensor([sample.index for sample in samples] + [-1] * (shape.samples - len(samples))),
        answer_of=torch.tensor(answers + [0] * (shape.sequences - len(answers))),
        is_causal=not share,
        values=_values(samples, [[sequences[index] for index in group] for group in groups], shape, like),
    )


def stack_forests(forests: Sequence[Forest]) -> Forest:
    """Forests of one shape as the rows of one, for a batch axis that is sharded."""
    first = forests[0]
    shifted = [
        replace(
            forest,
            targets=forest.targets._replace(sequence=forest.targets.sequence + index * len(first.answer_of)),
            answer_of=forest.answer_of + 2 * index * len(first.samples),
        )
        for index, forest in enumerate(forests)
    ]
    names = [name for name, value in vars(first).items() if isinstance(value, Tensor)]
    joined: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in shifted]) for name in names}
    targets = Targets(*map(torch.cat, zip(*(each.targets for each in shifted), strict=True)))
    values = {name: torch.cat([each.values[name] for each in forests]) for name in first.values}
    return replace(first, targets=targets, values=values, **joined)


def _values(
    samples: Sequence[Sample], rows: list[list[TokenSequence]], shape: Shape, like: Sample | None
) -> dict[str, Tensor]:
    if (like := like or next(iter(samples), None)) is None:
        return {}
    tables: dict[str, Any] = {name: np.zeros(shape.samples, np.float32) for name in like.values}
    for name, table in tables.items():
        table[: len(samples)] = [sample.values[name] for sample in samples]
    for name in like.sequences[0].values:
        tables[name] = np.zeros((shape.rows, shape.targets), np.float32)
        for line, row in zip(tables[name], filter(None, rows), strict=False):
            joined = np.concatenate([np.broadcast_to(each.values[name], each.targets.shape) for each in row])
            line[: len(joined)] = joined
    return {name: torch.from_numpy(table) for name, table in tables.items()}


def _lay_out(sequences: Sequence[TokenSequence], order: list[int], most_runs: int | None) -> list[np.ndarray]:
    """One row's tokens, positions and subtree ends, then the four fields of its targets. `order` is sorted."""
    room = sum(len(sequences[index].inputs) for index in order)
    tokens, positions, ends, path = (np.zeros(room, np.int64) for _ in range(4))  # path: the slot at each depth
    targets: list[tuple[np.ndarray, ...]] = [(np.zeros(0),) * 4]
    used = 0
    for index, shared in zip(order, shared_lengths([sequences[x].inputs for x in order], most_runs), strict=True):
        sequence, length = sequences[index], len(sequences[index].inputs)
        new = np.arange(used, used + length - shared)
        tokens[new], positions[new], path[shared:length] = sequence.inputs[shared:], np.arange(shared, length), new
        used += len(new)
        ends[path[:length]] = used
        at = sequence.targets
        targets.append((path[at - 1], sequence.tokens[at], sequence.weights[at], np.full(len(at), index)))
    return [tokens[:used], positions[:used], ends[:used], *map(np.concatenate, zip(*targets, strict=True))]
