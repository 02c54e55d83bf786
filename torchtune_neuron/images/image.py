"""An image as one model will see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from torchtune_neuron.images.source import ImageSource

if TYPE_CHECKING:
    import PIL.Image

if TYPE_CHECKING:
    from torch import Tensor


class Size(NamedTuple):
    height: int
    width: int


class Layout(NamedTuple):
    """What a processor does with an image of some size."""

    resizes: tuple[Size, ...]  # in order
    tile_sizes: tuple[Size, ...]
    grid: tuple[int, int]  # the rows and columns of one tile's features


class _Processor(Protocol):
    def expansion(self, layout: Layout) -> str: ...

    def pixels(self, image: PIL.Image.Image, layout: Layout) -> list[np.ndarray]: ...


@dataclass(frozen=True)
class Image:
    """It holds no pixels, so a dataset's images can all be in memory."""

    key: str  # a hash of the content and of every setting that affects the pixels
    source: ImageSource = field(compare=False)
    layout: Layout = field(compare=False)
    processor: _Processor = field(compare=False, repr=False)

    @property
    def tile_sizes(self) -> tuple[Size, ...]:
        return self.layout.tile_sizes

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of one tile's features. Only SmolVLM has more than one tile."""
        return self.layout.grid

    @property
    def tokens(self) -> int:
        """The number of features, each of which takes the place of one token."""
        return len(self.tile_sizes) * self.grid[0] * self.grid[1]

    @property
    def text(self) -> str:
        """What the chat template's placeholder expands to."""
        return self.processor.expansion(self.layout)

    def pixels(self) -> list[Tensor]:
        """Decodes the image, and returns its resized and normalised tiles, each [3, height, width] in fp32."""
        import torch  # reading and checking rows does without it

        return [torch.from_numpy(tile) for tile in self.processor.pixels(self.source.open(), self.layout)]
