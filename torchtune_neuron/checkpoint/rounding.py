"""Stochastic rounding of weights, so that a small update survives a cast to bf16 or fp16.

A base model's weights are exactly representable in its dtype. Rounding to nearest therefore undoes any update smaller
than half the gap between two neighbouring values. Rounding up or down at random, with the nearer value more likely,
keeps the update on average. The noise depends only on a seed, the tensor's name and the element's position, so any
process can round any shard independently and get the same result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.checkpoint.reading import Read, Region
from torchtune_neuron.utils.seeds import derive_seed

NOISE_LEVELS = 1 << 16
_ELEMENTS_AT_ONCE = 1 << 18  # small enough for the CPU's cache
_FP32_EXPONENT_BITS = 0x7F800000
_BINS = 8
_LARGEST_UNEVENNESS = 1e-3  # below this, rounding to the nearest loses less than 5% of an update


@dataclass(frozen=True)
class Reader:
    """Reads a model's tensors without rounding, and knows which need stochastic rounding in a less precise dtype."""

    exact: Read
    rounding_seed: Callable[[str, torch.dtype], int | None]  # None where rounding to the nearest loses nothing

    def __call__(self, name: str, region: Region = ()) -> Tensor:
        return self.exact(name, region)

    def for_dtype(self, dtype: torch.dtype) -> Read:
        """Returns a read function whose results can be cast to `dtype` without losing a small update."""

        def read(name: str, region: Region) -> Tensor:
            values = self.exact(name, region)
            if is_narrower(dtype, values.dtype) and (seed := self.rounding_seed(name, dtype)) is not None:
                return round_stochastically(values, dtype, seed, name, region)
            return values

        return read


def for_dtype(read: Read, dtype: torch.dtype) -> Read:
    return read.for_dtype(dtype) if isinstance(read, Reader) else read


def is_narrower(dtype: torch.dtype, than: torch.dtype) -> bool:
    """Whether `dtype` is bf16 or fp16, and has fewer mantissa bits than `than`."""
    if dtype not in (torch.bfloat16, torch.float16) or not than.is_floating_point:
        return False
    return torch.finfo(dtype).eps > torch.finfo(than).eps


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int, name: str, region: Region = ()) -> Tensor:
    """Casts a region of the tensor `name`, on the CPU. Values that `dtype` represents exactly are unchanged."""
    if not (values.numel() and is_narrower(dtype, values.dtype)):
        return values.to(dtype)
    rows, rounded = torch.atleast_1d(values.detach().cpu()), torch.empty(values.shape or 1, dtype=dtype, device="cpu")
    noise, step = Noise(seed, name, rows.shape, region), max(1, _ELEMENTS_AT_ONCE // rows[0].numel())
    for start in range(0, len(rows), step):
        span = slice(start, start + step)
        exact = rows[span].float()
        if not exact.sum().isfinite():  # adding to the bits of a NaN could make it a number
            rounded[span] = exact
        elif dtype == torch.bfloat16:  # bf16 is the upper 16 bits of fp32
            rounded.view(torch.int16)[span] = noise.of_rows(span).add_(exact.view(torch.int32)).bitwise_right_shift_(16)
        else:
            gaps = _gaps(exact, dtype)
            rounded[span] = to_integers(exact / gaps, noise.of_rows(span)).mul_(gaps)
    return rounded.view(values.shape)


def to_integers(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds stochastically to whole numbers."""
    size = values.abs()
    below = size.floor()
    return below.add_(size.sub_(below).mul_(NOISE_LEVELS) > noise).copysign_(values)


class Noise:
    """A uniform int32 below `NOISE_LEVELS` for each element of a region of a tensor.

    This is a multiply-shift hash: each index of the element picks a random number, and the noise is the upper bits of
    those numbers multiplied together.
    """

    def __init__(self, seed: int, name: str, shape: tuple[int, ...], region: Region = ()) -> None:
        factors = []
        for dim, size in enumerate(shape):
            start = region[dim].start if dim < len(region) else None
            generator = np.random.PCG64(derive_seed(seed, name, dim))
            generator.advance(start or 0)
            factors.append(generator.random_raw(size).astype(np.uint32))
        self._rows, self._columns = factors[0], np.ones((), np.uint32)
        for factor in factors[1:]:
            self._columns = np.multiply.outer(self._columns, factor | np.uint32(1))

    def of_rows(self, rows: slice) -> Tensor:
        products = np.multiply.outer(self._rows[rows], self._columns)
        products >>= np.uint32(16)
        return torch.from_numpy(products.view(np.int32))


def nearest_is_biased(values: Tensor) -> bool:
    """Whether rounding these values to the nearest integers would lose a small update that they contain.

    Nothing is lost if their fractional parts are spread evenly. If those cluster, the weights started on a grid.
    """
    values = values[(values != 0) & values.isfinite()]
    if not len(values):
        return False
    counts = (values.abs().frac() * _BINS).round().long().remainder(_BINS).bincount(minlength=_BINS)
    unevenness = (counts * (_BINS / len(values)) - 1).square().mean().item()
    by_chance = (_BINS - 1 + 6 * math.sqrt(2 * (_BINS - 1))) / len(values)  # chi-squared: its mean and six deviations
    return unevenness > _LARGEST_UNEVENNESS + by_chance


def in_gaps(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Divides each value by the local spacing of `dtype`, so that exactly representable values become integers."""
    return values.float() / _gaps(values.float(), dtype)


def _gaps(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the distance between the two values of `dtype` on either side of each fp32 value."""
    powers_of_two = (values.view(torch.int32) & _FP32_EXPONENT_BITS).view(torch.float32)
    return powers_of_two.clamp_(min=torch.finfo(dtype).smallest_normal).mul_(torch.finfo(dtype).eps)
