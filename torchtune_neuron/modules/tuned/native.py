"""Modules that call the CPU's C++ kernels. Each leaves to its parent the cases that its kernel does not cover."""

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.formats.table import PLAIN
from torchtune_neuron.modules.linear import local
from torchtune_neuron.modules.rope import Rotation
from torchtune_neuron.modules.tuned.in_place import InPlaceAttention, InPlaceMLP, InPlaceNorm, InPlaceVocabulary
from torchtune_neuron.modules.tuned.lora import FusedLoRALinear
from torchtune_neuron.native import layers
from torchtune_neuron.native.library import accepts


class NativeLinear(FusedLoRALinear):
    def _adapted_parts(self, x: Tensor, bias: Tensor | None) -> list[Tensor]:
        if self.format != PLAIN or not layers.has_few_rows(x, weight := self.own(self.weight)):
            return super()._adapted_parts(x, bias)
        y = layers.few_rows_matmul(x, weight)
        return self._with_adapters(x, y if bias is None else y.add_(bias), bias)


class NativeMLP(InPlaceMLP):
    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        is_silu = type(self.activation) is nn.SiLU
        is_tanh_gelu = type(self.activation) is nn.GELU and self.activation.approximate == "tanh"
        if not (accepts(gate, up) and (is_silu or is_tanh_gelu)):
            return super()._gated(gate, up)
        return layers.Gate.apply(gate, up, layers.SILU if is_silu else layers.GELU_TANH)


class NativeAttention(InPlaceAttention):
    def _rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        if not accepts(x, *rotation):
            return super()._rotated(x, rotation)
        return layers.Rotate.apply(x, *rotation)


class NativeNorm(InPlaceNorm):
    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        gain, dtype = local(self.weight).float(), dtype or x.dtype
        if dtype == torch.float16 or not accepts(x, gain):
            return super().forward(x, dtype)
        return layers.Norm.apply(x, gain + self.offset if self.offset else gain, self.eps, dtype)


class NativeVocabulary(InPlaceVocabulary):
    def logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return layers.few_rows_matmul(hidden, weight) if layers.has_few_rows(hidden, weight) else hidden @ weight.T

    def cross_entropy(self, logits: Tensor, tokens: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
        if cap or not accepts(logits):
            return super().cross_entropy(logits, tokens, cap)
        return layers.cross_entropy(logits, tokens), logits
