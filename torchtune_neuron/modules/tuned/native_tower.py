"""The parts of a vision tower that call the CPU's C++ kernels. Each leaves to its parent what they do not cover."""

from torch import Tensor

from torchtune_neuron.modules.vision.block import TowerAttention, TowerMLP
from torchtune_neuron.native import layers, tower
from torchtune_neuron.native.library import accepts

_ACTIVATIONS = {"silu": layers.SILU, "gelu_tanh": layers.GELU_TANH}


class NativeTowerAttention(TowerAttention):
    def _attend_in_groups(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if any(x.requires_grad for x in (q, k, v)) or not accepts(q, k, v) or tower.has_faster_attention(q.dtype):
            return super()._attend_in_groups(q, k, v)
        return tower.full_attention(q, k, v, self.scale)


class NativeTowerMLP(TowerMLP):
    def _activated(self, up: Tensor) -> Tensor:
        if up.requires_grad or not accepts(up) or self.activation_name not in _ACTIVATIONS:
            return super()._activated(up)
        return tower.activate(up, _ACTIVATIONS[self.activation_name])

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if not accepts(gate, up) or self.activation_name not in _ACTIVATIONS:
            return super()._gated(gate, up)
        return layers.Gate.apply(gate, up, _ACTIVATIONS[self.activation_name])
