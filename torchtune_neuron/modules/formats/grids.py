"""llama.cpp's simplest quantized types, as grids that a weight is rounded to while it is trained.

Each block of 32 weights in a row has an fp16 scale, and each weight is a whole multiple of it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 32
_FITS_THE_CACHE, _AT_ONCE_ON_A_GPU = 1 << 17, 1 << 24  # weights


@dataclass(frozen=True)
class Grid:
    """A block's largest weight becomes the lowest code, so the scale may be negative."""

    name: str
    lowest_code: int

    def codes_and_scales(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Takes fp32 blocks, [..., 32]. The arithmetic is llama.cpp's, step by step, so that ties fall the same way."""
        scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / self.lowest_code
        shifted = (blocks * _inverse(scales)).add_(0.5 - self.lowest_code).trunc_()
        return shifted.clamp_(max=-2 * self.lowest_code - 1).add_(self.lowest_code), scales.half()

    def rounded(self, weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values that a GGUF file gives back for a matrix. Rounding them again changes nothing."""
        if weight.shape[1] % BLOCK:  # a file stores such a matrix in fp16
            return weight.half().to(dtype, copy=True)
        rows = max(1, (_FITS_THE_CACHE if weight.is_cpu else _AT_ONCE_ON_A_GPU) // weight.shape[1])
        result = weight.new_empty(weight.shape, dtype=dtype)
        for part, target in zip(weight.split(rows), result.split(rows), strict=True):
            codes, scales = self.codes_and_scales(part.float().unflatten(1, (-1, BLOCK)))
            target.copy_(codes.mul_(scales).flatten(1))
        return result

    def holds(self, weight: Tensor) -> bool:
        return self.rounded(weight).equal(weight.float())


class _SymmetricGrid(Grid):
    def codes_and_scales(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        scales = blocks.abs().amax(-1, keepdim=True) / -self.lowest_code
        sizes = blocks.abs().mul_(_inverse(scales))
        whole = sizes.floor()
        return whole.add_(sizes.sub_(whole) >= 0.5).copysign_(blocks), scales.half()


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)


GRIDS = {grid.name: grid for grid in (Grid("q4_0", -8), Grid("q5_0", -16), _SymmetricGrid("q8_0", -127))}
EMBEDDING_GRID = GRIDS["q8_0"]  # for embeddings and the output head, which suffer most from rounding


class Rounding(NamedTuple):
    """How quantization-aware training rounds a model."""

    grid: Grid
    # A weight is cast to this dtype first. Layers compute in it, and FSDP gathers only a copy in it.
    dtype: torch.dtype

    @property
    def of_embeddings(self) -> "Rounding":
        return self._replace(grid=EMBEDDING_GRID)

    def apply(self, weight: Tensor, change: Tensor | None = None) -> Tensor:
        """Rounds the rows of `weight + change`, and passes the gradient through as if it had not."""
        weight = weight.to(self.dtype)
        rows = (weight if change is None else weight + change).flatten(0, -2)
        return _StraightThrough.apply(rows, self.grid.name, self.dtype).view(weight.shape)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, grid: str, dtype: torch.dtype) -> Tensor:
        return torch.ops.torchtune_neuron.round_to_grid(weight, grid, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None


# This is a custom operator, because the compiler would skip the cast of the scales to fp16.
_LIBRARY = torch.library.Library("torchtune_neuron", "FRAGMENT")
_LIBRARY.define("round_to_grid(Tensor weight, str grid, ScalarType dtype) -> Tensor")
_LIBRARY.impl(
    "round_to_grid", lambda weight, grid, dtype: GRIDS[grid].rounded(weight, dtype), "CompositeExplicitAutograd"
)
_LIBRARY.impl("round_to_grid", lambda weight, grid, dtype: weight.new_empty(weight.shape, dtype=dtype), "Meta")
