"""The batch format: a forest is a batch's sequences merged into prefix trees, laid out depth first.

A slot is one token position in a forest. Key `k` is visible to query `q` when `k <= q < subtree_end[k]`, so every token
sees exactly the earlier tokens of its own sequence. In a layer that sees ahead, `span_start[k]` replaces the first `k`,
so the slots of an image also see each other.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.forest.media import Media, media_of, rope_positions_of, span_start_of
from torchtune_neuron.forest.sample import PlacedImage, Sample, TokenSequence, images_before, shared_lengths


class Targets(NamedTuple):
    """The tokens to predict, each field `[b, m]`. Padding has weight 0."""

    slot: Tensor  # the slot whose output predicts the token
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
    answer_of: Tensor  # [sequences] 2 * the sample's index in `samples`, plus 1 if the sequence is rejected
    is_causal: bool = False  # each row is one sequence, so attention needs no mask
    attention: Any = None  # how attention runs over this forest; a backend sets it
    paths: Any = None  # how recurrent layers run over this forest
    values: Mapping[str, Tensor] = field(default_factory=dict)  # extra values: [b, m] from sequences, [s] from samples
    # These three are None in a forest without images.
    media: Media | None = None
    rope_positions: Tensor | None = None  # [3, b, n] for a model with M-RoPE, in place of `positions`
    span_start: Tensor | None = None  # [b, n] the first slot of the slot's image; for text, the slot itself

    def sum_by_answer(self, values: Tensor) -> Tensor:
        """Sums the weighted per-target `values`, `[b, m]`, into `[s, 2]`: each sample's chosen and rejected side."""
        answers = self.answer_of[self.targets.sequence.flatten()]
        sums = values.new_zeros(2 * len(self.samples)).index_add(0, answers, (values * self.targets.weight).flatten())
        return sums.view(-1, 2)

    def map(self, move: Callable[[Tensor], Tensor]) -> "Forest":
        moved = {name: move(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        values = {name: move(value) for name, value in self.values.items()}
        targets, media = Targets(*map(move, self.targets)), self.media and self.media.map(move)
        return replace(self, targets=targets, values=values, media=media, **moved)  # type: ignore[arg-type]

    def with_images(self, placed: Sequence[PlacedImage]) -> "Forest":
        """Returns this forest, which is on the host, with images at the given indices into its flattened slots."""
        if not placed:
            return self
        media = media_of(placed)
        return replace(
            self,
            media=media,
            rope_positions=rope_positions_of(media, self.positions, self.subtree_end),
            span_start=span_start_of(media, self.tokens.shape),
        )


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
    """Merges samples into one row of prefix trees or, without `share`, gives each sequence its own row.

    `pad` receives the smallest shape that fits, and may enlarge it. `like` is a sample with the same keys in `values`,
    which is needed if `samples` may be empty. With `most_runs`, the ancestors of every slot form at most that many runs
    of consecutive slots.
    """
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    answers = [2 * place + seq.rejected for place, sample in enumerate(samples) for seq in sample.sequences]
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].keys.tobytes())
    groups = [order] if share else [[index] for index in order]
    laid_out = [_lay_out(sequences, group, most_runs) for group in groups]
    rows = [columns for columns, _ in laid_out]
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
    images = [each.shifted(row * shape.slots) for row, (_, placed) in enumerate(laid_out) for each in placed]
    return Forest(
        tokens=torch.from_numpy(tokens),
        positions=torch.from_numpy(positions),
        subtree_end=torch.from_numpy(ends),
        targets=Targets(*map(torch.from_numpy, targets)),
        samples=torch.tensor([sample.index for sample in samples] + [-1] * (shape.samples - len(samples))),
        answer_of=torch.tensor(answers + [0] * (shape.sequences - len(answers))),
        is_causal=not share,
        values=_values(samples, [[sequences[index] for index in group] for group in groups], shape, like),
    ).with_images(images)


def stack_forests(forests: Sequence[Forest]) -> Forest:
    """Stacks forests of the same shape as the rows of one forest, for a batch axis that is sharded."""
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
    joined: dict[str, Any] = {name: torch.cat([getattr(forest, name) for forest in shifted]) for name in names}
    targets = Targets(*map(torch.cat, zip(*(forest.targets for forest in shifted), strict=True)))
    values = {name: torch.cat([forest.values[name] for forest in forests]) for name in first.values}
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
            joined = np.concatenate([np.broadcast_to(seq.values[name], seq.targets.shape) for seq in row])
            line[: len(joined)] = joined
    return {name: torch.from_numpy(table) for name, table in tables.items()}


def _lay_out(
    sequences: Sequence[TokenSequence], order: list[int], most_runs: int | None
) -> tuple[list[np.ndarray], list[PlacedImage]]:
    """Returns one row's columns, and its images at their slots.

    The columns are the tokens, positions and subtree ends, followed by the four fields of the targets. `order` lists
    the row's sequences, sorted by their keys.
    """
    room = sum(len(sequences[index].inputs) for index in order)
    tokens, positions, ends, path = (np.zeros(room, np.int64) for _ in range(4))  # path: the slot at each depth
    targets: list[tuple[np.ndarray, ...]] = [(np.zeros(0),) * 4]
    images: dict[int, PlacedImage] = {}  # by first slot
    used = 0
    for index, shared in zip(order, shared_lengths([sequences[x].keys for x in order], most_runs), strict=True):
        sequence, length = sequences[index], len(sequences[index].inputs)
        new = np.arange(used, used + length - shared)
        tokens[new], positions[new], path[shared:length] = sequence.inputs[shared:], np.arange(shared, length), new
        used += len(new)
        ends[path[:length]] = used
        for each in images_before(sequence.images, length):
            images[path[each.at[0]]] = PlacedImage(each.image, path[each.at])
        at = sequence.targets
        targets.append((path[at - 1], sequence.tokens[at], sequence.weights[at], np.full(len(at), index)))
    columns = [tokens[:used], positions[:used], ends[:used], *map(np.concatenate, zip(*targets, strict=True))]
    return columns, list(images.values())
