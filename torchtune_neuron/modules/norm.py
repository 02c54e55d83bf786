"""RMSNorm, computed in fp32 and rounded once."""

from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.linear import local


class RMSNorm(nn.Module):
    """Divides by the root mean square, and multiplies by `weight + offset`. Gemma has an `offset` of 1."""

    def __init__(self, size: int, eps: float = 1e-6, offset: float = 0.0) -> None:
        super().__init__()
        self.eps, self.offset = eps, offset
        self.initial = {"weight": 1 - offset}
        self.weight = nn.Parameter(torch.full((size,), 1 - offset))

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        gain = local(self.weight).float()
        return _Normalise.apply(x, gain + self.offset if self.offset else gain, self.eps, dtype or x.dtype)


class UnitNorm(nn.Module):
    """RMSNorm without a weight."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return rms_norm(x, self.eps, 1.0, dtype or x.dtype)


class NoNorm(nn.Module):
    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return x.to(dtype or x.dtype)


def rms_norm(x: Tensor, eps: float, gain: float, dtype: torch.dtype) -> Tensor:
    return _Normalise.apply(x, x.new_full(x.shape[-1:], gain, dtype=torch.float32), eps, dtype)


class _Normalise(torch.autograd.Function):
    """RMSNorm with its own backward.

    Keeps only its input for backward, where autograd would keep two fp32 copies of it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        wide = x.float()
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, gain, scale)
        # The result must be a new tensor: torch 2.11 compiles a wrong gradient for an alias (pytorch#180642).
        return wide * scale * gain if dtype == torch.float32 else (wide * scale).mul_(gain).to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, gain, scale = ctx.saved_tensors
        unit, gradient = x * scale, gradient.float()
        product = gradient * unit
        along_x = (product @ gain)[..., None] / x.shape[-1]
        grad_gain = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return (gradient * gain).addcmul_(unit, along_x, value=-1).mul_(scale).to(x.dtype), grad_gain, None, None
