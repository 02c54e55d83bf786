"""4-bit NormalFloat (Dettmers et al. 2023): two codes a byte, and a bf16 scale for each block of a row."""

import itertools
import math
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.utils import transfers

BLOCK = 64


def _quantiles(count: int) -> list[float]:
    """Evenly spaced quantiles of the upper half of a normal distribution, the largest scaled to 1."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    values = [NormalDist().inv_cdf(0.5 + (edge - 0.5) * step / count) for step in range(1, count + 1)]
    return [value / values[-1] for value in values]


LEVELS = (*(-value for value in reversed(_quantiles(7))), 0.0, *_quantiles(8))
_PAIRS = torch.from_numpy(np.array(list(itertools.product(LEVELS, repeat=2)), np.float32))  # by byte


def block_size(inputs: int) -> int:
    return math.gcd(inputs, BLOCK)


def shapes(weight: tuple[int, ...]) -> tuple[tuple[int, int], tuple[int, int]]:
    outputs, inputs = weight
    return (outputs, inputs // 2), (outputs, inputs // block_size(inputs))


def scales_of(weight: Tensor, block: int) -> Tensor:
    return weight.unflatten(1, (-1, block)).abs().amax(-1).to(torch.bfloat16)


def codes_of(weight: Tensor, block: int) -> Tensor:
    levels = torch.tensor(LEVELS, device=weight.device)
    unit = weight.float().unflatten(1, (-1, block)) / scales_of(weight, block).float().clamp(min=1e-30)[..., None]
    nearest = torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2, out_int32=True).flatten(1).to(torch.uint8)
    return nearest[:, 0::2] * 16 + nearest[:, 1::2]


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    pairs = transfers.to_device(_PAIRS, codes.device, dtype)
    unit = torch.nn.functional.embedding(codes.int(), pairs).view(*scales.shape, -1)
    return unit.mul_(scales.to(dtype)[..., None]).flatten(1)


def product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`x @ weight.T`. The weight is dequantised again in backward, so that only its codes are kept."""
    return _Product.apply(x, codes, scales)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scales)
        return x @ dequantize(codes, scales, x.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = ctx.saved_tensors
        return gradient @ dequantize(codes, scales, gradient.dtype), None, None
