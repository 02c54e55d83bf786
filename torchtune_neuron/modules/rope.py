"""Rotary position embeddings. Halves are rotated, as in Hugging Face's models, so no weight is permuted."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.utils import transfers


class Rotation(NamedTuple):
    cos: Tensor  # [b, n, 1, head_dim]
    sin: Tensor  # the same, with its first half negated

    def apply(self, x: Tensor) -> Tensor:
        """Rotates `x`, [b, n, heads, head_dim], by its positions."""
        first, second = x.chunk(2, -1)
        return torch.addcmul(x * self.cos, torch.cat([second, first], -1), self.sin)


class ScaledRotation(NamedTuple):
    """A rotation, with a factor for the queries at each position."""

    cos: Tensor
    sin: Tensor
    query_scale: Tensor  # [b, n, 1, 1]


@dataclass(frozen=True, kw_only=True)
class RoPE:
    dim: int  # how many of each head's leading dimensions are rotated
    base: float = 10_000.0
    factor: float = 1.0  # multiplies every wavelength
    amplitude: float = 1.0
    # (beta, length): queries are scaled by 1 + beta * log(1 + position // length).
    query_growth: tuple[float, int] | None = None

    def frequencies(self) -> Tensor:
        # Computed on the CPU, so that the frequencies do not depend on how a device rounds `pow`.
        plain = 1.0 / self.base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device="cpu") / self.dim)
        return torch.lerp(plain / self.factor, plain, self._unstretched_share(plain))

    def rotation(self, positions: Tensor, dtype: torch.dtype, frequencies: Tensor | None = None) -> Rotation:
        """`frequencies` are this RoPE's, if the caller already has them on the device."""
        if frequencies is None:
            frequencies = transfers.to_device(self.frequencies(), positions.device)
        # Angles are computed on each call, because Neuron cannot index a precomputed table by position.
        rotation = self.turning_by(positions[..., None, None].float() * frequencies, dtype)
        if self.query_growth is None:
            return rotation
        beta, length = self.query_growth
        scale = 1 + beta * (positions[..., None, None] // length).float().log1p()
        return ScaledRotation(*rotation, scale.to(dtype))  # type: ignore[return-value]

    def rotation_in_3d(self, positions: Tensor, axes: Tensor, dtype: torch.dtype, frequencies: Tensor) -> Rotation:
        """M-RoPE: `positions` is [3, b, n], and `axes` says which of the three each frequency reads."""
        return self.turning_by(positions.movedim(0, -1)[:, :, None, axes].float() * frequencies, dtype)

    def turning_by(self, angles: Tensor, dtype: torch.dtype) -> Rotation:
        """Returns the rotation of each pair of dimensions by its angle."""
        cos, sin = ((wave * self.amplitude).to(dtype) for wave in (angles.cos(), angles.sin()))
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def _unstretched_share(self, frequencies: Tensor) -> Tensor:
        return torch.zeros_like(frequencies)


NO_ROPE = RoPE(dim=0)


@dataclass(frozen=True, kw_only=True)
class StretchedRoPE(RoPE):
    """RoPE with a separate factor for each wavelength. Dimensions with an infinite factor are not rotated."""

    factors: tuple[float, ...]

    def frequencies(self) -> Tensor:
        return super().frequencies() / torch.tensor(self.factors, dtype=torch.float32, device="cpu")


@dataclass(frozen=True, kw_only=True)
class Llama3RoPE(RoPE):
    """Llama 3's scaling, which stretches only the wavelengths that are long relative to the original context.

    `low_turns` and `high_turns` bound the transition, in full rotations within the original context.
    """

    original_length: int
    low_turns: float
    high_turns: float

    def _unstretched_share(self, frequencies: Tensor) -> Tensor:
        turns = self.original_length * frequencies / (2 * math.pi)
        return ((turns - self.low_turns) / max(self.high_turns - self.low_turns, 1e-9)).clamp(0, 1)


@dataclass(frozen=True, kw_only=True)
class YarnRoPE(RoPE):
    """YaRN (Peng et al. 2023).

    Like Llama 3's scaling it stretches long wavelengths, but the transition is linear in the dimension's index.
    """

    original_length: int
    low_turns: float
    high_turns: float
    truncate: bool = True

    def _unstretched_share(self, frequencies: Tensor) -> Tensor:
        first, last = (
            self.dim * math.log(self.original_length / (turns * 2 * math.pi)) / (2 * math.log(self.base))
            for turns in (self.high_turns, self.low_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dim - 1)
        index = torch.arange(len(frequencies), dtype=torch.float32, device="cpu")
        return 1 - ((index - first) / (last - first or 1e-3)).clamp(0, 1)
