"""The images of Qwen2.5-VL, Qwen3-VL and Qwen 3.5, which keep their own size within a range of areas."""

import math
from typing import Any, ClassVar

from torchtune_neuron.images.decoding import BadImage
from torchtune_neuron.images.image import Layout, Size
from torchtune_neuron.images.processor import BICUBIC, CLIP_COLOURS, ImageProcessor, one_tile, whole_number

_MAX_ASPECT = 200
_LARGEST_AREA = 1 << 32


class QwenProcessor(ImageProcessor):
    defaults: ClassVar[dict[str, Any]] = CLIP_COLOURS | {
        "resample": BICUBIC,
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},  # areas, despite their names
        "patch_size": 14,
        "merge_size": 2,
    }
    placeholder = feature_token = "<|image_pad|>"

    def _configure(self, values: dict[str, Any]) -> None:
        self._cell = whole_number(values, "patch_size") * whole_number(values, "merge_size")
        self._smallest, self._largest = (
            whole_number(values, older, _LARGEST_AREA)
            if older in values
            else whole_number(values["size"], newer, _LARGEST_AREA)
            for older, newer in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )

    @property
    def marked_placeholder(self) -> str:
        return f"<|vision_start|>{self.placeholder}<|vision_end|>"

    @property
    def fewest_tokens(self) -> int:
        return 4

    @property
    def token_range(self) -> tuple[int, int]:
        return max(self._smallest // self._cell**2, 1), max(self._largest // self._cell**2, 1)

    def _capped(self, max_tokens: int) -> dict[str, Any]:
        largest = max_tokens * self._cell**2
        if largest >= self._largest:
            return {}
        # Enlarging rounds both sides up, which can make the area up to four times the smallest.
        smallest = min(self._smallest, largest // 4)
        older = {"min_pixels": smallest, "max_pixels": largest}
        size = {"size": {"shortest_edge": smallest, "longest_edge": largest}}
        return size | {key: area for key, area in older.items() if key in self._values}

    def layout(self, height: int, width: int) -> Layout:
        if max(height, width) > _MAX_ASPECT * min(height, width):
            raise BadImage(f"this model takes no image that is over {_MAX_ASPECT} times as long as wide. Crop it.")
        cell, sides = self._cell, (height, width)
        rows, columns = (round(side / cell) for side in sides)
        if rows * columns * cell**2 > self._largest:
            shrink = math.sqrt(height * width / self._largest)
            rows, columns = (max(math.floor(side / shrink / cell), 1) for side in sides)
        elif rows * columns * cell**2 < self._smallest:
            growth = math.sqrt(self._smallest / (height * width))
            rows, columns = (math.ceil(side * growth / cell) for side in sides)
        return one_tile(Size(rows * cell, columns * cell), cell)

    def expansion(self, layout: Layout) -> str:
        return self.feature_token * math.prod(layout.grid)
