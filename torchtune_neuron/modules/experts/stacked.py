"""One projection of all experts. Its rows of input are sorted by expert, so one grouped product serves them all."""

from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.modules import nf4
from torchtune_neuron.modules.layer_specs import Projection
from torchtune_neuron.modules.linear import Linear, local

_ALIGNMENT = 16  # bytes of a row, for torch's grouped product
_CODES_AT_ONCE = 1 << 24


class StackedLinear(Linear):
    """The experts' matrices lie one under another, so they are sharded, stored and quantized by rows as any other."""

    def __init__(self, name: str, projection: Projection, *, is_transposed: bool, std: float) -> None:
        rows, columns = (projection.inputs, projection.outputs) if is_transposed else projection[:2]
        super().__init__(columns, {name: projection.experts * rows}, std=std)
        self.projection, self.is_transposed = projection, is_transposed
        self.initial = {"bias": 0.0}
        self.bias = nn.Parameter(torch.zeros(projection.experts, projection.outputs)) if projection.bias else None

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        """Projects `x`, [rows, inputs], without the bias. `ends`, [experts], is where each expert's rows end."""
        weight, scales = (self.codes, self.scales) if self.weight is None else (local(self.weight).to(x.dtype), None)
        y = grouped_product(x, local(weight), local(scales), ends, self.is_transposed)
        for adapter in self.adapters.values():
            y = adapter(x, y, ends)
        return y


class StackedLoRA(nn.Module):
    """An adapter for each expert, laid out as PEFT's: A is [experts x rank, inputs], B [outputs, rank x experts]."""

    def __init__(self, projection: Projection, rank: int, scale: float) -> None:
        super().__init__()
        self.scale, self._experts = scale, projection.experts
        self.held = slice(None)  # the experts that this process computes
        self.a = nn.Parameter(torch.empty(projection.experts * rank, projection.inputs))
        self.b = nn.Parameter(torch.empty(projection.outputs, rank * projection.experts))

    def forward(self, x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
        a = local(self.a).unflatten(0, (self._experts, -1))[self.held].flatten(0, 1)
        b = local(self.b).unflatten(1, (-1, self._experts)).permute(2, 1, 0)[self.held].flatten(0, 1)
        low = grouped_product(x, a.to(x.dtype), None, ends, False) * self.scale
        return y + grouped_product(low, b.to(x.dtype).contiguous(), None, ends, True)


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of `a`'s rows by its matrix in `b`; or, if `b` has rows too, `a`'s columns by those."""
    widths = (a.shape[0] if b.dim() == 2 else a.shape[1], b.shape[-1])
    if not any(width * a.itemsize % _ALIGNMENT for width in widths):
        return torch._grouped_mm(a, b, ends)
    starts = ends[:-1].tolist()
    if b.dim() == 2:
        return torch.stack([x @ y for x, y in zip(a.tensor_split(starts, 1), b.tensor_split(starts), strict=True)])
    return torch.cat([x @ y for x, y in zip(a.tensor_split(starts), b, strict=True)])


def _dequantized(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """In slices, since the lookup's indices take as much memory as its result."""
    matrix, rows = (
        codes.new_empty(len(codes), 2 * codes.shape[1], dtype=dtype),
        max(1, _CODES_AT_ONCE // codes.shape[1]),
    )
    for part, some_codes, some_scales in zip(matrix.split(rows), codes.split(rows), scales.split(rows), strict=True):
        part.copy_(nf4.dequantize(some_codes, some_scales, dtype))
    return matrix


# These are operators of their own, since the compiler refuses a grouped product in fp32, and would keep a dequantised
# weight for backward.
def _product(x: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, is_transposed: bool) -> Tensor:
    matrices = (weight if scales is None else _dequantized(weight, scales, x.dtype)).unflatten(0, (len(ends), -1))
    return _grouped_mm(x.contiguous(), matrices if is_transposed else matrices.mT, ends)


def _product_shape(x: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, is_transposed: bool) -> Tensor:
    columns = weight.shape[1] * (1 if scales is None else 2)
    return x.new_empty(x.shape[0], columns if is_transposed else weight.shape[0] // ends.shape[0])


def _outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return _grouped_mm(a.contiguous().T, b.contiguous(), ends).flatten(0, 1)


def _outer_shape(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(ends.shape[0] * a.shape[1], b.shape[1])


_LIBRARY = torch.library.Library("torchtune_neuron", "FRAGMENT")
_LIBRARY.define("grouped_product(Tensor x, Tensor weight, Tensor? scales, Tensor ends, bool is_transposed) -> Tensor")
_LIBRARY.define("grouped_outer(Tensor a, Tensor b, Tensor ends) -> Tensor")
_LIBRARY.impl("grouped_product", _product, "CompositeExplicitAutograd")
_LIBRARY.impl("grouped_product", _product_shape, "Meta")
_LIBRARY.impl("grouped_outer", _outer, "CompositeExplicitAutograd")
_LIBRARY.impl("grouped_outer", _outer_shape, "Meta")
_OPERATORS = torch.ops.torchtune_neuron


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, is_transposed: bool) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, scales, ends)
        ctx.is_transposed = is_transposed
        return _OPERATORS.grouped_product(x, weight, scales, ends, is_transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scales, ends = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _OPERATORS.grouped_product(grad, weight, scales, ends, not ctx.is_transposed)
        if ctx.needs_input_grad[1]:
            grad_weight = _OPERATORS.grouped_outer(*((x, grad) if ctx.is_transposed else (grad, x)), ends)
        return grad_x, grad_weight, None, None, None


def grouped_product(x: Tensor, weight: Tensor, scales: Tensor | None, ends: Tensor, is_transposed: bool) -> Tensor:
    """Multiplies each expert's rows of `x` by its matrix. With `scales`, `weight` holds 4-bit codes."""
    return _GroupedProduct.apply(x, weight, scales, ends, is_transposed)
