"""In-place elementwise kernels for a CPU without compilation, where writing a new tensor is several times slower."""

from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.attention.layer import Attention
from torchtune_neuron.modules.linear import local
from torchtune_neuron.modules.mlp import GatedMLP
from torchtune_neuron.modules.norm import RMSNorm
from torchtune_neuron.modules.rope import Rotation
from torchtune_neuron.modules.target_logits import Vocabulary

aten = torch.ops.aten


class InPlaceMLP(GatedMLP):
    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if type(self.activation) not in (nn.SiLU, nn.GELU):
            return super()._gated(gate, up)
        return _Gate.apply(gate, up, self.activation)


class _Gate(torch.autograd.Function):
    """`activation(gate) * up`. The activation is computed again in backward, and not kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: nn.Module) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return activation(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (gate, up), activation = ctx.saved_tensors, ctx.activation
        grad_gate = grad * up
        if isinstance(activation, nn.GELU):
            aten.gelu_backward.grad_input(grad_gate, gate, approximate=activation.approximate, grad_input=grad_gate)
        else:
            aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, activation(gate).mul_(grad), None


class InPlaceAttention(Attention):
    def _rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        return _Rotate.apply(x, *rotation)


class _Rotate(torch.autograd.Function):
    """RoPE. Its gradient is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -1), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    rotated = x * cos
    for half, other, wave in zip(rotated.chunk(2, -1), x.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True):
        half.addcmul_(other, wave, value=direction)
    return rotated


class InPlaceNorm(RMSNorm):
    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if x.dtype != torch.float32:
            return super().forward(x, dtype)
        return _Normalise.apply(x, local(self.weight).float() + self.offset, self.eps).to(dtype or x.dtype)


class _Normalise(torch.autograd.Function):
    """RMSNorm with a fused backward.

    torch has no fused RMSNorm on a CPU, but LayerNorm's backward with a mean of zero differs from it by only one term.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, gain, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        grad_x, grad_gain, _ = aten.native_layer_norm_backward(
            grad, x, gain.shape, torch.zeros_like(scale), scale, gain, None, wanted
        )
        return grad_x.add_((grad @ gain)[..., None] * scale / len(gain)), grad_gain, None


class InPlaceVocabulary(Vocabulary):
    def log_prob_and_grad(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits, index = logits.float(), tokens[:, None]
        picked = torch.log_softmax(logits, -1, out=logits).gather(1, index)
        return picked[:, 0], logits.exp_().scatter_(1, index, picked.expm1())
