"""One projection for all experts. The input rows are sorted by expert, so one grouped matmul computes them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.experts.grouped import grouped_mm, grouped_mm_of_codes, reads_codes
from torchtune_neuron.modules.formats.table import FORMATS
from torchtune_neuron.modules.layer_specs import Projection
from torchtune_neuron.modules.linear import Linear, local

_WEIGHTS_DECODED_AT_ONCE = 1 << 25


class StackedLinear(Linear):
    """Stacks the experts' matrices by rows, so that they are sharded, stored and quantized like any other weight."""

    is_tuned = False  # see `grouped_mm`

    def __init__(self, name: str, projection: Projection, *, is_transposed: bool, std: float) -> None:
        rows, columns = (projection.inputs, projection.outputs) if is_transposed else projection[:2]
        super().__init__(columns, {name: projection.experts * rows}, std=std)
        self.projection, self.is_transposed = projection, is_transposed
        self.initial = {"bias": 0.0}
        self.bias = nn.Parameter(torch.zeros(projection.experts, projection.outputs)) if projection.bias else None

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        """Projects `x`, [rows, inputs], without the bias. `ends`, [experts], is where each expert's rows end."""
        if self.format.keeps_matrix:
            y = _GroupedMatmul.apply(x, self._weight_as(x.dtype), ends, self.is_transposed, self.is_tuned)
        else:
            y = _DecodingGroupedMatmul.apply(
                x, ends, self.is_transposed, self.is_tuned, self.format.name, self.inputs, *self.stored()
            )
        if self.rounding:  # the adapters are inside the rounded matrix
            return y
        for adapter in self.adapters.values():
            y = adapter(x, y, ends, self.is_tuned)
        return y


class StackedLoRA(nn.Module):
    """An adapter for each expert, laid out as PEFT's: A is [experts x rank, inputs], B [outputs, rank x experts]."""

    def __init__(self, projection: Projection, rank: int, scale: float) -> None:
        super().__init__()
        self.scale, self._experts = scale, projection.experts
        self.held = slice(None)  # the experts that this process computes
        self.a = nn.Parameter(torch.empty(projection.experts * rank, projection.inputs))
        self.b = nn.Parameter(torch.empty(projection.outputs, rank * projection.experts))

    def forward(self, x: Tensor, y: Tensor, ends: Tensor, is_tuned: bool) -> Tensor:
        a, b = (matrices.flatten(0, 1) for matrices in self._held_matrices())
        low = _GroupedMatmul.apply(x, a.to(x.dtype), ends, False, is_tuned) * self.scale
        return y + _GroupedMatmul.apply(low, b.to(x.dtype).contiguous(), ends, True, is_tuned)

    def change(self, base: StackedLinear) -> Tensor:
        """Returns what the adapters add to the weights of this process's experts, in fp32."""
        a, b = self._held_matrices()
        change = b.float().mT @ (a.float() * self.scale)
        return (change.mT if base.is_transposed else change).flatten(0, 1)

    def _held_matrices(self) -> tuple[Tensor, Tensor]:
        """Returns A, [experts, rank, inputs], and the transpose of B, [experts, rank, outputs]."""
        a = local(self.a).unflatten(0, (self._experts, -1))
        return a[self.held], local(self.b).unflatten(1, (-1, self._experts)).permute(2, 1, 0)[self.held]


def _matmul(x: Tensor, weight: Tensor, ends: Tensor, is_transposed: bool, is_tuned: bool) -> Tensor:
    matrices = weight.unflatten(0, (len(ends), -1))
    return grouped_mm(x.contiguous(), matrices if is_transposed else matrices.mT, ends, is_tuned)


def _matmul_shape(x: Tensor, weight: Tensor, ends: Tensor, is_transposed: bool, is_tuned: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1] if is_transposed else weight.shape[0] // ends.shape[0])


def _decoding_matmul(
    x: Tensor,
    stored: Sequence[Tensor],
    ends: Tensor,
    is_transposed: bool,
    is_tuned: bool,
    format_name: str,
    columns: int,
) -> Tensor:
    weight_format = FORMATS[format_name]
    if is_tuned and reads_codes(x, ends, weight_format, columns):
        return grouped_mm_of_codes(x.contiguous(), stored, ends, is_transposed, weight_format)
    weight, rows = x.new_empty(len(stored[0]), columns), max(1, _WEIGHTS_DECODED_AT_ONCE // columns)
    for start in range(0, len(weight), rows):  # in slices, since decoding may need as much memory again as its result
        span = slice(start, start + rows)
        weight[span] = weight_format.matrix([tensor[span] for tensor in stored], x.dtype)
    return _matmul(x, weight, ends, is_transposed, is_tuned)


def _decoding_matmul_shape(
    x: Tensor,
    stored: Sequence[Tensor],
    ends: Tensor,
    is_transposed: bool,
    is_tuned: bool,
    format_name: str,
    columns: int,
) -> Tensor:
    return x.new_empty(x.shape[0], columns if is_transposed else stored[0].shape[0] // ends.shape[0])


def _outer(a: Tensor, b: Tensor, ends: Tensor, is_tuned: bool) -> Tensor:
    return grouped_mm(a.contiguous().T, b.contiguous(), ends, is_tuned).flatten(0, 1)


def _outer_shape(a: Tensor, b: Tensor, ends: Tensor, is_tuned: bool) -> Tensor:
    return a.new_empty(ends.shape[0] * a.shape[1], b.shape[1])


# These are custom operators, since the compiler refuses a grouped matmul in fp32, and would keep a decoded weight for
# backward.
_LIBRARY = torch.library.Library("torchtune_neuron", "FRAGMENT")
_LIBRARY.define("grouped_matmul(Tensor x, Tensor weight, Tensor ends, bool is_transposed, bool is_tuned) -> Tensor")
_LIBRARY.impl("grouped_matmul", _matmul, "CompositeExplicitAutograd")
_LIBRARY.impl("grouped_matmul", _matmul_shape, "Meta")
_LIBRARY.define(
    "decoding_grouped_matmul(Tensor x, Tensor[] stored, Tensor ends, bool is_transposed, bool is_tuned,"
    " str format_name, int columns) -> Tensor"
)
_LIBRARY.impl("decoding_grouped_matmul", _decoding_matmul, "CompositeExplicitAutograd")
_LIBRARY.impl("decoding_grouped_matmul", _decoding_matmul_shape, "Meta")
_LIBRARY.define("grouped_outer(Tensor a, Tensor b, Tensor ends, bool is_tuned) -> Tensor")
_LIBRARY.impl("grouped_outer", _outer, "CompositeExplicitAutograd")
_LIBRARY.impl("grouped_outer", _outer_shape, "Meta")
_OPERATORS = torch.ops.torchtune_neuron


class _GroupedMatmul(torch.autograd.Function):
    """Multiplies each expert's rows of `x` by that expert's matrix."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, ends: Tensor, is_transposed: bool, is_tuned: bool) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, ends)
        ctx.is_transposed, ctx.is_tuned = is_transposed, is_tuned
        return _OPERATORS.grouped_matmul(x, weight, ends, is_transposed, is_tuned)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _OPERATORS.grouped_matmul(grad, weight, ends, not ctx.is_transposed, ctx.is_tuned)
        if ctx.needs_input_grad[1]:
            grad_weight = _OPERATORS.grouped_outer(*((x, grad) if ctx.is_transposed else (grad, x)), ends, ctx.is_tuned)
        return grad_x, grad_weight, None, None, None


class _DecodingGroupedMatmul(torch.autograd.Function):
    """A grouped matmul with a frozen weight, given as its format's stored tensors. Backward decodes them again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        ends: Tensor,
        is_transposed: bool,
        is_tuned: bool,
        format_name: str,
        columns: int,
        *stored: Tensor,
    ) -> Any:
        ctx.save_for_backward(ends, *stored)
        ctx.is_transposed, ctx.is_tuned, ctx.format_name, ctx.columns = is_transposed, is_tuned, format_name, columns
        return _OPERATORS.decoding_grouped_matmul(x, stored, ends, is_transposed, is_tuned, format_name, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, *stored = ctx.saved_tensors
        grad_x = _OPERATORS.decoding_grouped_matmul(
            grad, stored, ends, not ctx.is_transposed, ctx.is_tuned, ctx.format_name, ctx.columns
        )
        return grad_x, None, None, None, None, None, *(None for _ in stored)
