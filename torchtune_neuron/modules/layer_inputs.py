"""Gemma 4's per-layer inputs: each block gets a small extra input that is computed from the token alone."""

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.formats.grids import Rounding
from torchtune_neuron.modules.layer_specs import LayerSpec
from torchtune_neuron.modules.linear import Linear, local, random_matrix
from torchtune_neuron.modules.mlp import ACTIVATIONS
from torchtune_neuron.modules.norm import RMSNorm


class LayerInputs(nn.Module):
    """Computes every layer's input, from a second embedding matrix and from the token's main embedding."""

    rounding: Rounding | None = None  # of the table, set by quantization-aware training

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.width = architecture.layers[0].input_width
        # As in transformers, the row that an image's slots read gets no gradient.
        self.slot_token = architecture.vision.slot_token if architecture.vision else None
        total = architecture.num_layers * self.width
        self.table = random_matrix(architecture.input_vocab_size, total, architecture.init_std)
        self.projection = Linear(architecture.hidden_size, {"projection": total}, std=architecture.init_std)
        self.norm = RMSNorm(self.width, architecture.norm_eps, architecture.norm_offset)

    def forward(self, tokens: Tensor, embedded: Tensor) -> tuple[Tensor, ...]:
        """Returns a tensor for each layer, [b, n, width]."""
        rows = nn.functional.embedding(tokens, local(self.table), padding_idx=self.slot_token)
        rows = self.rounding.apply(rows) if self.rounding else rows
        looked_up = rows.to(embedded.dtype).unflatten(-1, (-1, self.width))
        projected = (self.projection(embedded) * embedded.shape[-1] ** -0.5).unflatten(-1, (-1, self.width))
        return (torch.add(self.norm(projected), looked_up, alpha=self.width**0.5) * 0.5**0.5).unbind(2)


class LayerInput(nn.Module):
    """Computes what one block adds to the residual stream from its per-layer input."""

    def __init__(self, architecture: Architecture, spec: LayerSpec) -> None:
        super().__init__()
        hidden, width, std = architecture.hidden_size, spec.input_width, architecture.init_std
        self.gate = Linear(hidden, {"gate": width}, std=std)
        self.projection = Linear(width, {"projection": hidden}, std=std)
        self.norm = RMSNorm(hidden, architecture.norm_eps, architecture.norm_offset)
        self.activation = ACTIVATIONS[architecture.activation]()

    def forward(self, x: Tensor, own_input: Tensor) -> Tensor:
        return self.norm(self.projection(self.activation(self.gate(x)) * own_input))
