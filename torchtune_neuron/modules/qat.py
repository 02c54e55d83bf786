"""Quantization-aware training: makes a finished model compute with the weights that its GGUF file will have."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchtune_neuron.modules.decoder import TransformerDecoder
from torchtune_neuron.modules.embedding import Embedding
from torchtune_neuron.modules.formats.grids import Rounding
from torchtune_neuron.modules.linear import Linear


def apply_rounding(model: TransformerDecoder, rounding: Rounding) -> None:
    for layer in _linear_layers(model):
        layer.rounding = rounding
    for embedding in model.embeddings():
        embedding.rounding = rounding.of_embeddings
    if model.layer_inputs:
        model.layer_inputs.rounding = rounding.of_embeddings


@contextmanager
def rounded_once(model: TransformerDecoder) -> Iterator[None]:
    """Keeps the rounded matrices, for many forward passes during which the weights do not change."""
    layers: list[Linear | Embedding] = [*_linear_layers(model), model.embeddings()[-1]]
    for layer in layers:
        layer.kept_matrix = layer.rounded_matrix().detach() if layer.rounding else None
    try:
        yield
    finally:
        for layer in layers:
            layer.kept_matrix = None


def _linear_layers(model: TransformerDecoder) -> list[Linear]:
    return [layer for layer in model.layers.modules() if isinstance(layer, Linear)]
