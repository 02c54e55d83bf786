"""Gemma's images. Gemma 3 squashes each to one square, and Gemma 4 scales each to one area."""

import math
from typing import Any, ClassVar

from torchtune_neuron.images.image import Layout, Size
from torchtune_neuron.images.processor import BICUBIC, BILINEAR, ImageProcessor, one_tile, whole_number

_BUDGETS = (70, 140, 280, 560, 1120)  # the only values of `max_soft_tokens` that transformers takes


class Gemma3Processor(ImageProcessor):
    defaults: ClassVar[dict[str, Any]] = {
        "resample": BILINEAR,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"height": 224, "width": 224},
    }

    def _configure(self, values: dict[str, Any]) -> None:
        self._size = Size(whole_number(values["size"], "height"), whole_number(values["size"], "width"))
        self._tokens = whole_number({"image_seq_length": 256} | self.settings.processor, "image_seq_length")
        if math.isqrt(self._tokens) ** 2 != self._tokens:
            raise ValueError("image_seq_length must be a square number")
        self.placeholder = self._named_tokens.get("boi_token", "<start_of_image>")
        self.feature_token = self._named_tokens.get("image_token", "<image_soft_token>")
        self._closing = self._named_tokens.get("eoi_token", "<end_of_image>")

    @property
    def fewest_tokens(self) -> int:
        return self._tokens

    def _capped(self, max_tokens: int) -> dict[str, Any]:
        return {}

    def layout(self, height: int, width: int) -> Layout:
        side = math.isqrt(self._tokens)
        return Layout((self._size,), (self._size,), (side, side))

    def expansion(self, layout: Layout) -> str:
        return f"\n\n{self.placeholder}{self.feature_token * self._tokens}{self._closing}\n\n"


class Gemma4Processor(ImageProcessor):
    defaults: ClassVar[dict[str, Any]] = {
        "resample": BICUBIC,
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "max_soft_tokens": 280,
    }

    def _configure(self, values: dict[str, Any]) -> None:
        self._cell = whole_number(values, "patch_size") * whole_number(values, "pooling_kernel_size")
        self._budget = whole_number(values, "max_soft_tokens")
        self.placeholder = self.feature_token = self._named_tokens.get("image_token", "<|image|>")
        self._opening = self._named_tokens.get("boi_token", "<|image>")
        self._closing = self._named_tokens.get("eoi_token", "<image|>")

    @property
    def fewest_tokens(self) -> int:
        return _BUDGETS[0]

    @property
    def token_range(self) -> tuple[int, int]:
        return self._budget, self._budget

    def _capped(self, max_tokens: int) -> dict[str, Any]:
        return {"max_soft_tokens": min(self._budget, max(budget for budget in _BUDGETS if budget <= max_tokens))}

    def layout(self, height: int, width: int) -> Layout:
        scale = math.sqrt(self._budget * self._cell**2 / (height * width))
        rows, columns = (math.floor(scale * side / self._cell) for side in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, self._budget)
        elif not columns:
            rows, columns = min(height // width, self._budget), 1
        return one_tile(Size(rows * self._cell, columns * self._cell), self._cell)

    def expansion(self, layout: Layout) -> str:
        return self._opening + self.feature_token * math.prod(layout.grid) + self._closing
