"""The images of a forest: which slots take their features, and what that means for RoPE and for attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.forest.sample import PlacedImage
from torchtune_neuron.images import Image


@dataclass(frozen=True, eq=False)
class Media:
    images: tuple[Image, ...]  # each distinct image once
    slots: Tensor  # [features] the slots that take a feature in place of an embedding, as indices into b x n
    rows: Tensor  # [features] the feature that each takes, among the concatenated features of `images`
    placed: tuple[PlacedImage, ...]  # each occurrence of an image, with indices into b x n. It stays on the host

    def map(self, move: Callable[[Tensor], Tensor]) -> "Media":
        return replace(self, slots=move(self.slots), rows=move(self.rows))


def media_of(placed: Sequence[PlacedImage]) -> Media:
    """Lists the distinct images among `placed`, whose `at` are indices into a forest's flattened slots."""
    images = {each.image.key: each.image for each in placed}
    first_row = dict(zip(images, accumulate((image.tokens for image in images.values()), initial=0), strict=False))
    slots = np.concatenate([each.at for each in placed], dtype=np.int64)
    rows = np.concatenate([first_row[each.image.key] + np.arange(len(each.at)) for each in placed])
    return Media(tuple(images.values()), torch.from_numpy(slots), torch.from_numpy(rows), tuple(placed))


def span_start_of(media: Media, shape: Sequence[int]) -> Tensor:
    """Returns, [b, n], the first slot of each slot's image, or the slot itself if it is text."""
    rows, width = shape
    starts = np.arange(rows * width)
    for each in media.placed:
        starts[each.at] = each.at[0]
    return torch.from_numpy(starts.reshape(rows, width) % width)


def rope_positions_of(media: Media, positions: Tensor, subtree_end: Tensor) -> Tensor:
    """Returns the positions of M-RoPE, [3, b, n], for a forest on the host.

    Text has three equal positions. An image that starts at p has (p, p + row, p + column), and the text after it goes
    on from p + the longer side.
    """
    rows, width = positions.shape
    ends, changes = subtree_end.numpy(), np.zeros((rows, width + 1), np.int64)
    for each in media.placed:
        row, last = divmod(int(each.at[-1]), width)
        changes[row, last + 1] += rope_shift([each])
        changes[row, ends[row, last]] -= rope_shift([each])
    of_text = (positions.numpy() + changes.cumsum(1)[:, :width]).flatten()
    three = np.tile(of_text, (3, 1))
    for each in media.placed:
        cell_rows, cell_columns = np.divmod(np.arange(len(each.at)), each.image.grid[1])
        three[:, each.at] = of_text[each.at[0]] + np.stack([np.zeros_like(cell_rows), cell_rows, cell_columns])
    return torch.from_numpy(three.reshape(3, rows, width))


def rope_shift(images: Sequence[PlacedImage]) -> int:
    """Returns what M-RoPE adds to the depth of a token that follows these images."""
    return sum(max(each.image.grid) - each.image.tokens for each in images)
