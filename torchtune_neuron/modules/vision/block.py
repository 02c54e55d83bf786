"""A block of a vision tower. It takes the patches of all tiles at once, as [patches, width]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from torchtune_neuron.modules.mlp import ACTIVATIONS
from torchtune_neuron.modules.rope import Rotation
from torchtune_neuron.modules.vision.layers import VisionLinear, build_norm
from torchtune_neuron.modules.vision.patches import Span, joined
from torchtune_neuron.modules.vision_specs import TowerBlockSpec, TowerSpec


class TowerBlock(nn.Module):
    """`run` is an attribute, so that the engine can wrap it in activation checkpointing."""

    def __init__(self, tower: TowerSpec, spec: TowerBlockSpec) -> None:
        super().__init__()
        output_norm = tower.norm if spec.output_norms else None
        self.attention_norm = build_norm(tower.norm, tower.width, tower.norm_eps)
        self.attention = TowerAttention(tower, spec)
        self.attention_out_norm = build_norm(output_norm, tower.width, tower.norm_eps)
        self.mlp_norm = build_norm(tower.norm, tower.width, tower.norm_eps)
        self.mlp = TowerMLP(tower.width, spec)
        self.mlp_out_norm = build_norm(output_norm, tower.width, tower.norm_eps)
        self.run: Callable[..., Any] = type(self)._run

    def forward(self, x: Tensor, rotation: Rotation | None, spans: Sequence[Span], dtype: torch.dtype) -> Tensor:
        return self.run(self, x, rotation, spans, dtype)

    def _run(self, x: Tensor, rotation: Rotation | None, spans: Sequence[Span], dtype: torch.dtype) -> Tensor:
        x = x + self.attention_out_norm(self.attention(self.attention_norm(x, dtype), rotation, spans))
        return x + self.mlp_out_norm(self.mlp(self.mlp_norm(x, dtype)))


class TowerAttention(nn.Module):
    def __init__(self, tower: TowerSpec, spec: TowerBlockSpec) -> None:
        super().__init__()
        self.spec, widths = spec, spec.qkv_widths
        self.scale = 1.0 if spec.head_norms else spec.head_dim**-0.5
        self.qkv_proj: VisionLinear | None = None
        if spec.is_clamped:  # each projection has its own limits for the input, so they cannot be fused
            for name, width in widths.items():
                self.add_module(name, _linear(spec, name, tower.width, width))
        elif spec.is_packed:
            self.qkv_proj = _linear(spec, "qkv_proj", tower.width, sum(widths.values()))
            self.qkv_proj.cuts = tuple(widths.values())
        else:
            self.qkv_proj = VisionLinear(tower.width, widths, bias=spec.bias)
        self.o_proj = _linear(spec, "o_proj", widths["q_proj"], tower.width)
        kinds = ("rms", "rms", "weightless") if spec.head_norms else (None,) * 3
        self.q_norm, self.k_norm, self.v_norm = (build_norm(kind, spec.head_dim, tower.norm_eps) for kind in kinds)

    def forward(self, x: Tensor, rotation: Rotation | None, spans: Sequence[Span]) -> Tensor:
        projected = self.qkv_proj(x) if self.qkv_proj else [getattr(self, name)(x) for name in self.spec.qkv_widths]
        q, k, v = (part.unflatten(-1, (-1, self.spec.head_dim)) for part in projected)
        q, k, v = self.q_norm(q), self.k_norm(k), self.v_norm(v)
        if rotation:
            q, k = (rotation.apply(heads.unflatten(-1, rotation.cos.shape[-2:])).flatten(-2) for heads in (q, k))
        return self.o_proj(self._attend(q, k, v, spans).flatten(1))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spans: Sequence[Span]) -> Tensor:
        """Attends within each group of patches. The arguments and the result are [patches, heads, head_dim]."""
        lengths, mixed = [span.groups * span.size for span in spans], []
        for span, *parts in zip(spans, *(x.split(lengths) for x in (q, k, v)), strict=True):
            mixed.append(self._attend_in_groups(*(part.unflatten(0, span) for part in parts)).flatten(0, 1))
        return joined(mixed)

    def _attend_in_groups(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The arguments and the result are [groups, patches, heads, head_dim]."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mixed = scaled_dot_product_attention(q, k, v, scale=self.scale, enable_gqa=q.shape[1] != k.shape[1])
        return mixed.transpose(1, 2)


class TowerMLP(nn.Module):
    def __init__(self, width: int, spec: TowerBlockSpec) -> None:
        super().__init__()
        self.gate_proj = _linear(spec, "gate_proj", width, spec.mlp_width) if spec.is_gated else None
        self.up_proj = _linear(spec, "up_proj", width, spec.mlp_width)
        self.down_proj = _linear(spec, "down_proj", spec.mlp_width, width)
        self.activation_name, self.activation = spec.activation, ACTIVATIONS[spec.activation]()

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self._activated(self.up_proj(x)))
        return self.down_proj(self._gated(self.gate_proj(x), self.up_proj(x)))

    def _activated(self, up: Tensor) -> Tensor:
        return self.activation(up)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * up


def _linear(spec: TowerBlockSpec, name: str, inputs: int, outputs: int) -> VisionLinear:
    return VisionLinear(inputs, {name: outputs}, bias=spec.bias, is_clamped=spec.is_clamped)
