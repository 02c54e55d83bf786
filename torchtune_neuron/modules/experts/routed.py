"""Routes each token to its top experts.

No token is dropped, because a capacity limit would make the result depend on packing and parallelism.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.experts.stacked import StackedLinear
from torchtune_neuron.modules.layer_specs import ExpertsSpec, LayerSpec
from torchtune_neuron.modules.linear import local, random_matrix
from torchtune_neuron.modules.mlp import ACTIVATIONS
from torchtune_neuron.modules.norm import RMSNorm


class Route(NamedTuple):
    probs: Tensor  # [slots, experts]
    choices: Tensor  # [slots, top_k]


class Gate(nn.Module):
    """A small projection in fp32, which is neither quantized nor adapted."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float) -> None:
        super().__init__()
        self.weight = random_matrix(outputs, inputs, std)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else local(self.bias).float()
        return nn.functional.linear(x.float(), local(self.weight).float(), bias)


class Experts(nn.Module):
    gate_up_proj: StackedLinear
    down_proj: StackedLinear

    def __init__(self, architecture: Architecture, spec: ExpertsSpec) -> None:
        super().__init__()
        self.spec, self.activation = spec, ACTIVATIONS[architecture.activation]()
        self.count = spec.count  # the experts on this process
        for name, sizes in spec.projections(architecture.hidden_size).items():
            setattr(self, name, StackedLinear(name, sizes, is_transposed=spec.is_transposed, std=architecture.init_std))

    def forward(self, x: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        """Sums the chosen experts' outputs for `x`, [slots, hidden]. `weights` and `choices` are [slots, top_k]."""
        experts, order, ends, places = sorted_by_expert(choices, self.count)
        slots, weights = order // choices.shape[1], weights.to(x.dtype)
        inner = self.gate_up_proj(Spread.apply(x, slots, places), ends)
        if self.gate_up_proj.bias is not None:
            inner = inner + nn.functional.embedding(experts, local(self.gate_up_proj.bias).to(x.dtype))
        # Weighted here, so that backward need not keep every expert's output.
        y = Collect.apply(self.down_proj(self._gated(inner, weights.flatten()[order, None]), ends), slots, places)
        if self.down_proj.bias is None:
            return y
        by_expert = weights.new_zeros(len(x), self.count).scatter(1, choices, weights)
        return torch.addmm(y, by_expert, local(self.down_proj.bias).to(x.dtype))

    def _gated(self, inner: Tensor, weights: Tensor) -> Tensor:
        if self.spec.clamp is None:
            gate, up = inner.chunk(2, 1)
            return self.activation(gate) * up * weights
        (limit, slope), (gate, up) = self.spec.clamp, inner.unflatten(1, (-1, 2)).unbind(2)
        gate = gate.clamp(max=limit)
        return gate * (gate * slope).sigmoid() * (up.clamp(-limit, limit) + 1) * weights


class RoutedExperts(nn.Module):
    """A router and its experts. It also combines their output with that of the block's dense MLP."""

    def __init__(self, architecture: Architecture, layer: LayerSpec) -> None:
        super().__init__()
        assert layer.experts is not None
        self.spec, hidden, std = layer.experts, architecture.hidden_size, architecture.init_std
        self.router = Gate(hidden, self.spec.count, bias=self.spec.bias, std=std)
        self.experts = Experts(architecture, self.spec)
        if self.spec.has_own_norms:
            norms = (RMSNorm(hidden, architecture.norm_eps, architecture.norm_offset) for _ in range(4))
            self.router_norm, self.input_norm, self.output_norm, self.dense_norm = norms
            self.initial = {"expert_scale": 1.0}
            self.expert_scale = nn.Parameter(torch.ones(self.spec.count))
        elif layer.mlp:
            self.dense_gate = Gate(hidden, 1, bias=False, std=std)

    def forward(self, residual: Tensor, x: Tensor, dense: Tensor | None) -> tuple[Tensor, Route]:
        """`x` is `residual` after the block's norm, and `dense` is the output of the block's MLP for `x`."""
        if not self.spec.has_own_norms:
            weights, route = self._route(x)
            y = self.experts(x.flatten(0, 1), weights, route.choices).view(x.shape)
            return y if dense is None else torch.addcmul(y, dense, self.dense_gate(x).sigmoid().to(x.dtype)), route
        weights, route = self._route(self.router_norm(residual, torch.float32) * x.shape[-1] ** -0.5)
        weights = weights * local(self.expert_scale)[route.choices]
        y = self.experts(self.input_norm(residual, x.dtype).flatten(0, 1), weights, route.choices).view(x.shape)
        return self.dense_norm(dense) + self.output_norm(y), route

    def _route(self, x: Tensor) -> tuple[Tensor, Route]:
        probs = self.router(x.flatten(0, 1)).softmax(-1)
        weights, choices = probs.topk(self.spec.top_k)
        return weights / weights.sum(-1, keepdim=True) if self.spec.renormalises else weights, Route(probs, choices)


def sorted_by_expert(choices: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sorts the routing choices by expert.

    Returns the sorted experts, the original index of each sorted row, the end of each expert's rows, and the sorted row
    of each choice.
    """
    experts, order = choices.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(count, device=choices.device), right=True, out_int32=True)
    places = torch.scatter(order, 0, order, torch.arange(len(order), device=choices.device))
    return experts, order, ends, places.view(choices.shape)


def _collected(rows: Tensor, places: Tensor) -> Tensor:
    """Sums each slot's rows. Unlike autograd's `index_add`, it sums in fp32 and in a deterministic order."""
    if torch.compiler.is_compiling():
        return rows[places].sum(1)
    return nn.functional.embedding_bag(places, rows.detach().contiguous(), mode="sum")


class Spread(torch.autograd.Function):
    """Copies each slot to one sorted row for each of its experts."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _collected(grad, *ctx.saved_tensors), None, None


class Collect(torch.autograd.Function):
    """Sums the sorted rows that belong to each slot."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return _collected(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
