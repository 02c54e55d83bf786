"""Stochastic rounding of weights and optimizer state to bf16 or 8 bits, so that small updates still add up.

`noise` is uniform: an int32 below 2**16, its `packed_noise`, or a float below 1 on devices that cannot reinterpret
bits.
"""

import math

import torch
from torch import Tensor

NOISE_LEVELS = 1 << 16

# The 8-bit format has no per-block scale, so it does not depend on how a tensor is sharded.
_OCTAVE_STEPS, _LOWEST_OCTAVE = 4, -60  # the second moment ranges from 2**-60 to 2**3.75
_LARGEST_RATIO = 8.0  # of the first moment to the root of the second; AdamW's usual betas keep it below 7.3


def packed_noise(noise: Tensor) -> Tensor:
    """Returns int32 noise in 16 bits. It rounds every value the same way."""
    return (noise - NOISE_LEVELS // 2).short()


def _unpacked(noise: Tensor) -> Tensor:
    return noise.int() + NOISE_LEVELS // 2 if noise.dtype == torch.int16 else noise


def to_bf16(exact: Tensor, noise: Tensor) -> Tensor:
    """Rounds to values that bf16 represents exactly, and returns them in fp32. `exact` is overwritten."""
    if noise.is_floating_point():
        spacing = 2.0 ** (exact.abs().clamp(min=1e-30).log2().floor() - 7)
        return (exact / spacing + noise).floor() * spacing
    return exact.view(torch.int32).add_(_unpacked(noise)).bitwise_and_(-NOISE_LEVELS).view(torch.float32)


def from_8_bits(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Decodes Adam's two moments to fp32, from an int8 and a uint8 code."""
    square = _second_moment(second.float())
    root_of_ratio = first.float() / 127
    return root_of_ratio * root_of_ratio.abs() * _LARGEST_RATIO * square.sqrt(), square


def to_8_bits(mean: Tensor, square: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Encodes Adam's two moments. Each rounds up or down at random, with odds that preserve its expected value."""
    draw = noise if noise.is_floating_point() else _unpacked(noise) / NOISE_LEVELS
    below = ((square.clamp(min=1e-30).log2() - _LOWEST_OCTAVE) * _OCTAVE_STEPS).floor().clamp(0, 254)
    second = below + (square > torch.lerp(_second_moment(below), _second_moment(below + 1), draw))
    steps = (mean.abs() / _second_moment(second).sqrt() / _LARGEST_RATIO).clamp(max=1) * 127**2
    below = steps.sqrt().floor().clamp(max=126)
    other_draw = (draw * 256).frac()
    return mean.sign() * (below + (steps > torch.lerp(below.square(), (below + 1).square(), other_draw))), second


def _second_moment(code: Tensor) -> Tensor:
    return ((code / _OCTAVE_STEPS + _LOWEST_OCTAVE) * math.log(2)).exp()  # XLA has no exp2
