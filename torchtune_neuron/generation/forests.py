"""Puts samples on a device as one forest, to be read without training."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torchtune_neuron.backends import Backend
from torchtune_neuron.forest import Forest, Sample, build_forest
from torchtune_neuron.forest.forest import Shape
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.recurrent.paths import Paths
from torchtune_neuron.utils import transfers


def host_forest(samples: Sequence[Sample], backend: Backend) -> Forest:
    """The samples' forest, padded as the device's attention needs it."""

    def padded(shape: Shape) -> Shape:
        return shape._replace(slots=max(shape.slots + -shape.slots % backend.slot_multiple, backend.fewest_slots))

    return build_forest(samples, pad=padded)


def to_device(forest: Forest, model: TransformerDecoder, backend: Backend) -> Forest:
    paths = Paths(forest.positions, backend.device) if model.architecture.is_recurrent else None
    forest = forest.map(lambda tensor: transfers.to_device(tensor, backend.device))
    return replace(forest, attention=backend.attention(forest, compute_dtype(model), model.architecture), paths=paths)


def compute_dtype(model: TransformerDecoder) -> torch.dtype:
    return model.compute_dtype or model.embedding.weight.dtype
