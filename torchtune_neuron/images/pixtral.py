"""Mistral 3's images, which keep their own size up to a longest side, and are written a row at a time."""

import math
from typing import Any, ClassVar

from torchtune_neuron.images.image import Layout, Size
from torchtune_neuron.images.processor import BICUBIC, CLIP_COLOURS, ImageProcessor, one_tile, round_up, whole_number


class PixtralProcessor(ImageProcessor):
    defaults: ClassVar[dict[str, Any]] = CLIP_COLOURS | {
        "resample": BICUBIC,
        "size": {"longest_edge": 1024},
    }

    def _configure(self, values: dict[str, Any]) -> None:
        own = {"patch_size": 16, "spatial_merge_size": 1} | self.settings.processor
        self._cell = whole_number(own, "patch_size") * whole_number(own, "spatial_merge_size")
        self._longest = whole_number(values["size"], "longest_edge")
        self.placeholder = self.feature_token = str(own.get("image_token", "[IMG]"))
        self._row_break = str(own.get("image_break_token", "[IMG_BREAK]"))
        self._closing = str(own.get("image_end_token", "[IMG_END]"))

    @property
    def fewest_tokens(self) -> int:
        return 1

    def _capped(self, max_tokens: int) -> dict[str, Any]:
        return {"size": {"longest_edge": min(self._longest, math.isqrt(max_tokens) * self._cell)}}

    def layout(self, height: int, width: int) -> Layout:
        shrink = max(height / self._longest, width / self._longest, 1)
        sides = (round_up(max(math.floor(side / shrink), 1), self._cell) for side in (height, width))
        return one_tile(Size(*sides), self._cell)

    def expansion(self, layout: Layout) -> str:
        rows, columns = layout.grid
        return self._row_break.join([self.feature_token * columns] * rows) + self._closing
