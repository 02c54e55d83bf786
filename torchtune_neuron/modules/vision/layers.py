"""The linear layers and norms of a tower and a projector."""

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.linear import Linear, local, random_matrix
from torchtune_neuron.modules.norm import NoNorm, RMSNorm, UnitNorm
from torchtune_neuron.modules.weight_specs import Fused, WeightSpec

LIMITS = ("input_min", "input_max", "output_min", "output_max")


class VisionLinear(Linear):
    """A linear layer that may clamp its input and output. As a class of its own, it is never switched to fp8."""

    def __init__(self, inputs: int, parts: dict[str, int], *, bias: bool, is_clamped: bool = False) -> None:
        super().__init__(inputs, parts, bias=bias)
        self.limits = nn.Parameter(torch.empty(len(LIMITS)), requires_grad=False) if is_clamped else None

    def forward(self, x: Tensor) -> Tensor:
        if self.limits is None:
            return super().forward(x)
        limits = local(self.limits).to(x.dtype)
        return super().forward(x.clamp(limits[0], limits[1])).clamp(limits[2], limits[3])

    def weight_specs(self) -> dict[str, WeightSpec]:
        return super().weight_specs() | {"limits": Fused({f".{name}": 1 for name in LIMITS})}


class TransposedLinear(nn.Module):
    """A matrix of [inputs, outputs]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = random_matrix(inputs, outputs, 0.02)

    def forward(self, x: Tensor) -> Tensor:
        return x @ local(self.weight).to(x.dtype)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.eps, self.initial = eps, {"weight": 1.0}
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        weight, bias = (local(parameter).to(x.dtype) for parameter in (self.weight, self.bias))
        return nn.functional.layer_norm(x, x.shape[-1:], weight, bias, self.eps).to(dtype or x.dtype)


def build_norm(kind: str | None, size: int, eps: float, offset: float = 0.0) -> nn.Module:
    match kind:
        case None:
            return NoNorm()
        case "layer":
            return LayerNorm(size, eps)
        case "rms":
            return RMSNorm(size, eps, offset)
        case "weightless":
            return UnitNorm(eps)
    raise ValueError(f"'{kind}' is not a kind of norm")
