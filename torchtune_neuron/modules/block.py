"""A layer of the decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.forest.slots import select
from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.attention.layer import Attend, Attention
from torchtune_neuron.modules.attention.variant import VariantAttention
from torchtune_neuron.modules.layer_specs import AttentionSpec, DeltaSpec
from torchtune_neuron.modules.mlp import GatedMLP
from torchtune_neuron.modules.norm import NoNorm, RMSNorm
from torchtune_neuron.modules.recurrent.conv import ShortConv
from torchtune_neuron.modules.recurrent.delta import GatedDelta
from torchtune_neuron.modules.rope import Rotation


class Block(nn.Module):
    """A mixer and an MLP. The two halves are attributes, so that each can be compiled or recomputed from outside."""

    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        spec, eps, offset = architecture.layers[index], architecture.norm_eps, architecture.norm_offset

        def norm(is_there: bool, eps: float) -> nn.Module:
            return RMSNorm(architecture.hidden_size, eps, offset) if is_there else NoNorm()

        self.mixer_name, self.residual_scale = spec.mixer.name, architecture.residual_scale
        self.attention_norm = norm(architecture.input_norms, eps)
        self.add_module(self.mixer_name, _mixer(architecture, index))
        self.attention_out_norm = norm(architecture.output_norms, architecture.output_norm_eps or eps)
        self.mlp_norm = norm(architecture.input_norms, eps)
        self.mlp: Any = spec.mlp and GatedMLP(architecture, spec.mlp)
        self.mlp_out_norm = norm(architecture.output_norms, architecture.output_norm_eps or eps)
        self.attend: Callable[..., Any] = type(self)._attend
        self.transform: Callable[..., Any] = type(self)._transform
        self.run: Callable[..., Any] = type(self)._run

    @property
    def mixer(self) -> Any:
        return getattr(self, self.mixer_name)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, slots: Tensor | None = None) -> Tensor:
        """With `slots`, only those are carried on after the mixer."""
        return self.run(self, x, rotation, attend, slots)

    def _run(self, x: Tensor, rotation: Rotation, attend: Attend, slots: Tensor | None) -> Tensor:
        x = self.attend(self, x, rotation, attend)
        return self.transform(self, x if slots is None else select(x, slots), rotation.cos.dtype)

    def _attend(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        # The stream `x` may be wider than the dtype that layers compute in, which is the rotation's.
        mixed = self.mixer(self.attention_norm(x, rotation.cos.dtype), rotation, attend)
        return self._add(x, self.attention_out_norm(mixed))

    def _transform(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._add(x, self.mlp_out_norm(self.mlp(self.mlp_norm(x, dtype))))

    def _add(self, x: Tensor, change: Tensor) -> Tensor:
        return x + change if self.residual_scale == 1 else torch.add(x, change, alpha=self.residual_scale)


def _mixer(architecture: Architecture, index: int) -> nn.Module:
    spec = architecture.layers[index].mixer
    if isinstance(spec, AttentionSpec):
        return (Attention if spec.is_plain else VariantAttention)(architecture, index)
    return GatedDelta(architecture, spec) if isinstance(spec, DeltaSpec) else ShortConv(architecture, spec)
