"""SmolVLM's images: square tiles, followed by the whole image shrunk to one more tile."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

from torchtune_neuron.images.image import Layout, Size
from torchtune_neuron.images.processor import LANCZOS, ImageProcessor, round_up, whole_number

if TYPE_CHECKING:
    import PIL.Image

_FENCE = "<fake_token_around_image>"
_LONGEST_SIDE = 4096  # transformers' own bound, whatever the settings say


class Idefics3Processor(ImageProcessor):
    defaults: ClassVar[dict[str, Any]] = {
        "resample": LANCZOS,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
        "do_image_splitting": True,
    }
    placeholder = feature_token = "<image>"

    def _configure(self, values: dict[str, Any]) -> None:
        self._longest = whole_number(values["size"], "longest_edge")
        self._tile = whole_number(values["max_image_size"], "longest_edge")
        self._splits = bool(values["do_image_splitting"])
        self._tile_tokens = whole_number({"image_seq_len": 169} | self.settings.processor, "image_seq_len")
        if math.isqrt(self._tile_tokens) ** 2 != self._tile_tokens:
            raise ValueError("image_seq_len must be a square number")

    @property
    def fewest_tokens(self) -> int:
        return self._tile_tokens

    def _capped(self, max_tokens: int) -> dict[str, Any]:
        tiles_per_side = max(math.isqrt(max_tokens // self._tile_tokens - 1), 1)
        return {"size": {"longest_edge": min(self._longest, tiles_per_side * self._tile)}} if self._splits else {}

    def layout(self, height: int, width: int) -> Layout:
        tile, side = Size(self._tile, self._tile), math.isqrt(self._tile_tokens)
        scaled = _with_long_side(Size(height, width), self._longest, multiple=2)
        if max(scaled) > _LONGEST_SIDE:
            scaled = _with_long_side(scaled, _LONGEST_SIDE, multiple=1)
        whole = _with_long_side(scaled, round_up(max(scaled), self._tile), self._tile) if self._splits else tile
        count = whole.height * whole.width // self._tile**2
        return Layout((scaled, whole), (tile,) * (count + 1 if count > 1 else 1), (side, side))

    def expansion(self, layout: Layout) -> str:
        features = self.feature_token * self._tile_tokens
        overview = f"{_FENCE}<global-img>{features}{_FENCE}"
        if len(layout.tile_sizes) == 1:
            return overview
        rows, columns = (range(1, length // self._tile + 1) for length in layout.resizes[-1])
        lines = ["".join(f"{_FENCE}<row_{row}_col_{column}>{features}" for column in columns) for row in rows]
        return "\n".join([*lines, "", overview])

    def _tiles(self, image: PIL.Image.Image, layout: Layout) -> list[PIL.Image.Image]:
        if len(layout.tile_sizes) == 1:
            return [image]
        side = self._tile
        corners = [(left, top) for top in range(0, image.height, side) for left in range(0, image.width, side)]
        tiles = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*tiles, self._resized(image, Size(side, side))]


def _with_long_side(size: Size, long: int, multiple: int) -> Size:
    """Scales a size. Its short side is truncated, and then raised to a multiple."""
    aspect = size.width / size.height
    if size.width >= size.height:
        return Size(max(round_up(int(long / aspect), multiple), 1), long)
    return Size(long, max(round_up(int(long * aspect), multiple), 1))
