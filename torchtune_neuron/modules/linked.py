"""Blocks that take or give more than the stream: borrowed keys, inputs of their own, and their routers' choices.

All of it travels as arguments and results, since recomputation and FSDP follow nothing else.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.forest.slots import last_target_at, select
from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.attention.variant import Borrowed
from torchtune_neuron.modules.block import Block
from torchtune_neuron.modules.experts.routed import Route, RoutedExperts
from torchtune_neuron.modules.layer_inputs import LayerInput
from torchtune_neuron.modules.linear import local
from torchtune_neuron.modules.mixer import Attend
from torchtune_neuron.modules.rope import Rotation

FIXED = "layer_scalar"  # the one parameter that is never trained


def build_block(architecture: Architecture, index: int) -> Block:
    spec, shares_keys = architecture.layers[index], any(each.kv_source is not None for each in architecture.attentions)
    is_linked = spec.experts or spec.input_width or spec.has_scalar or shares_keys
    return (LinkedBlock if is_linked else Block)(architecture, index)


class LinkedBlock(Block):
    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__(architecture, index)
        spec = architecture.layers[index]
        self.kv_source = spec.kv_source
        self.lends = any(each.kv_source == index for each in architecture.attentions)
        self.routed = RoutedExperts(architecture, spec) if spec.experts else None
        self.layer_input = LayerInput(architecture, spec) if spec.input_width else None
        self.initial = {FIXED: 1.0}
        self.layer_scalar = nn.Parameter(torch.ones(1), requires_grad=False) if spec.has_scalar else None

    def forward(self, x: Tensor, *arguments: Any) -> Any:
        return self.run(self, x, *arguments)

    def _run(  # type: ignore[override]
        self,
        x: Tensor,
        rotation: Rotation,
        attend: Attend,
        slots: Tensor | None,
        borrowed: Borrowed | None,
        own_input: Tensor | None,
    ) -> tuple[Tensor, list[Tensor], Route | None]:
        x, *lent = self.attend(self, x, rotation, attend, borrowed) if self.mixer_name else (x,)
        x, route = self.transform(self, x if slots is None else select(x, slots), rotation.cos.dtype, own_input)
        return x, lent, route

    def _attend(self, x: Tensor, rotation: Rotation, attend: Attend, borrowed: Borrowed | None) -> Any:  # type: ignore[override]
        if borrowed is None and not self.lends:
            return (super()._attend(x, rotation, attend),)
        mixed, *lent = self.mixer.with_keys(self.attention_norm(x, rotation.cos.dtype), rotation, attend, borrowed)
        return self._add(x, self.attention_out_norm(mixed)), *(lent if self.lends else ())

    def _transform(self, x: Tensor, dtype: torch.dtype, own_input: Tensor | None) -> Any:  # type: ignore[override]
        route = None
        if self.has_feed_forward:
            normed = self.mlp_norm(x, dtype)
            change = self.mlp(normed) if self.mlp else None
            if self.routed:
                change, route = self.routed(x, normed, change)
            x = self._add(x, self.mlp_out_norm(change))
        if self.layer_input:
            x = x + self.layer_input(x.to(dtype), own_input)
        return x if self.layer_scalar is None else x * local(self.layer_scalar), route


class Links:
    """What the linked blocks of one forward pass hand to one another, and to the loss."""

    def __init__(self, inputs: tuple[Tensor, ...], width: int) -> None:
        """`inputs` has each layer's own input, [b, `width`, size], if the model has such."""
        self.routes: dict[int, Route] = {}  # by layer
        self._inputs, self._width = inputs, width
        self._lent: dict[int, list[Tensor]] = {}
        self._selection: tuple[Tensor, ...] = ()

    def run(
        self, index: int, block: LinkedBlock, x: Tensor, rotation: Rotation, attend: Attend, slots: Tensor | None
    ) -> Tensor:
        borrowed = None if block.kv_source is None else Borrowed(*self._lent[block.kv_source], *self._selection)
        if slots is not None:
            self._selection = slots, last_target_at(slots, self._width)
        own_input = None
        if self._inputs:
            own_input = select(self._inputs[index], self._selection[0]) if self._selection else self._inputs[index]
        x, self._lent[index], route = block(x, rotation, attend, slots, borrowed, own_input)
        self.routes |= {index: route} if route else {}
        return x
