"""A linear layer whose adapters are added inside its own matmul.

An adapter's matmuls are so thin that they are limited by memory bandwidth. Here the layer's matmul accumulates onto the
adapter's result, so no output is copied or added separately, in forward or in backward.
"""

from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.modules.linear import Linear, local


class FusedLoRALinear(Linear):
    def _adapted_parts(self, x: Tensor, bias: Tensor | None) -> list[Tensor]:
        adapters: list[Any] = list(self.adapters.values())
        if not adapters or not self._is_frozen_matrix() or any(adapter.needs_own_pass() for adapter in adapters):
            return super()._adapted_parts(x, bias)
        a = torch.cat([local(adapter.a) * adapter.scale for adapter in adapters]).to(x.dtype)
        y = _Adapted.apply(x, self._weight_as(x.dtype), a, self._block_diagonal(len(a)).to(x.dtype))
        return self._split(y if bias is None else y + bias, 1)

    def _is_frozen_matrix(self) -> bool:
        if self.format.keeps_matrix:
            return not any(getattr(self, name).requires_grad for name in self.stored_names)
        return torch.compiler.is_compiling()  # uncompiled, autograd would keep the decoded matrix for backward

    def _block_diagonal(self, ranks: int) -> Tensor:
        """Returns all adapters' B matrices as one block-diagonal matrix, [outputs, ranks]."""
        blocks, column = [], 0
        for name, width in self.parts.items():
            if name in self.adapters:
                b = self.own(self.adapters[name].b)  # type: ignore[arg-type]
                blocks.append(torch.nn.functional.pad(b, (column, ranks - column - b.shape[1])))
                column += b.shape[1]
            else:
                blocks.append(local(next(self.adapters.parameters())).new_zeros(width // self.groups, ranks))
        return torch.cat(blocks)


class _Adapted(torch.autograd.Function):
    """`x @ (weight + b @ a).T` for a frozen weight. The thin matmuls take the layouts that a CPU runs fastest."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        low = x @ a.T.contiguous()  # [tokens, ranks]
        ctx.save_for_backward(x, weight, a, b, low)
        return _sum_of_matmuls(low, b.T.contiguous(), x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        grad_low = grad_y @ b
        grad_x = _sum_of_matmuls(grad_low, a, grad_y, weight) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad_low.T @ x, (low.T @ grad_y).T


def _accumulate(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return torch.mm(a, b).addmm_(c, d)


# This is a custom operator, because the compiler would turn `addmm_` into a copy and a matmul.
_LIBRARY = torch.library.Library("torchtune_neuron", "FRAGMENT")
_LIBRARY.define("sum_of_matmuls(Tensor a, Tensor b, Tensor c, Tensor d) -> Tensor")
_LIBRARY.impl("sum_of_matmuls", _accumulate, "CompositeExplicitAutograd")
_sum_of_matmuls = torch.ops.torchtune_neuron.sum_of_matmuls.default
