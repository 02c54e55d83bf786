"""RMSNorm, RoPE, the MLP's gate, the cross-entropy and small matmuls. layers.h and matmul.h have the kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.native.library import accepts, run, with_contiguous_rows

_NORM_ROWS_PER_BLOCK = 32
FEW_ROWS = range(2, 129)  # for one row and for many, the matmul library is as fast


class Activation(NamedTuple):
    """The function `x * sigmoid(x * (linear + cubic * x**2))`."""

    linear: float
    cubic: float


SILU = Activation(1.0, 0.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class Norm(torch.autograd.Function):
    """RMSNorm of `x`, times an fp32 `gain`, in `dtype`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        rows, y = _as_matrix(x), x.new_empty(x.shape, dtype=dtype)
        scale = x.new_empty(len(rows), dtype=torch.float32)
        run("norm_forward", rows, gain, y.view(rows.shape), scale, eps)
        ctx.save_for_backward(rows, gain, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        rows, gain, scale = ctx.saved_tensors
        grad_x, by_block = rows.new_empty(rows.shape), None
        if ctx.needs_input_grad[1]:
            by_block = gain.new_zeros(math.ceil(len(rows) / _NORM_ROWS_PER_BLOCK), len(gain))
        run("norm_backward", _as_matrix(grad), rows, gain, scale, grad_x, by_block, _NORM_ROWS_PER_BLOCK)
        return grad_x.view(grad.shape), None if by_block is None else by_block.sum(0), None, None


class Rotate(torch.autograd.Function):
    """RoPE on `x`, [b, n, heads, head_dim]. Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.waves = [_as_matrix(wave.expand(*x.shape[:2], 1, x.shape[3])) for wave in (cos, sin)]
        return _rotated(x, ctx.waves, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rotated(grad, ctx.waves, -1), None, None


def _rotated(x: Tensor, waves: list[Tensor], direction: int) -> Tensor:
    y = x.new_empty(x.shape)
    run("rotate", with_contiguous_rows(x.flatten(0, 1)), *waves, y.flatten(0, 1), direction)
    return y


class Gate(torch.autograd.Function):
    """`activation(gate) * up`. The activation is computed again in backward, and not kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        inputs, y = (_as_matrix(gate), _as_matrix(up)), gate.new_empty(gate.shape)
        run("gate_forward", *inputs, _as_matrix(y), *activation)
        ctx.save_for_backward(*inputs)
        ctx.activation = activation
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_gate, grad_up = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
        outputs = _as_matrix(grad_gate), _as_matrix(grad_up)
        run("gate_backward", _as_matrix(grad), *ctx.saved_tensors, *outputs, *ctx.activation)
        return grad_gate, grad_up, None


def cross_entropy(logits: Tensor, tokens: Tensor) -> Tensor:
    """Returns each row's loss in fp32, and overwrites `logits` with that loss's gradient."""
    tokens, losses = tokens.long().contiguous(), logits.new_empty(len(logits), dtype=torch.float32)
    logits.gather(1, tokens[:, None])  # raises for a token outside the vocabulary, which the kernel does not check
    run("cross_entropy", logits, tokens, losses)
    return losses


def has_few_rows(x: Tensor, weight: Tensor) -> bool:
    """Whether `few_rows_matmul` serves `x @ weight.T`. It has no backward."""
    is_fp32 = x.dtype == weight.dtype == torch.float32
    return len(x) in FEW_ROWS and is_fp32 and not torch.is_grad_enabled() and accepts(x, weight)


def few_rows_matmul(x: Tensor, weight: Tensor) -> Tensor:
    y = x.new_empty(len(x), len(weight))
    run("few_rows", with_contiguous_rows(x), with_contiguous_rows(weight), y)
    return y


def _as_matrix(x: Tensor) -> Tensor:
    return with_contiguous_rows(x.reshape(-1, x.shape[-1]))
