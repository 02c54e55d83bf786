"""Builds a forest from samples and moves it to a device, for inference."""

from collections.abc import Sequence

import numpy as np

from torchtune_neuron.backends import Backend
from torchtune_neuron.forest import Forest, Sample, TokenSequence, build_forest
from torchtune_neuron.forest.forest import Shape
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.forests import forest_on_device
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.parallel.placement import Placement


def prompt_sample(index: int, prompt: Sequence[int]) -> Sample:
    """Returns a prompt as a sample. Its one target is a placeholder, which marks where to predict from."""
    return Sample([TokenSequence(np.r_[prompt, 0], np.r_[np.zeros(len(prompt)), 1])], index)


def host_forest(samples: Sequence[Sample], backend: Backend) -> Forest:
    """Builds the samples' forest on the host, padded as the device's attention kernel requires."""

    def padded(shape: Shape) -> Shape:
        return shape._replace(slots=max(shape.slots + -shape.slots % backend.slot_multiple, backend.fewest_slots))

    return build_forest(samples, pad=padded)


def to_device(forest: Forest, model: TransformerDecoder, backend: Backend) -> Forest:
    """Moves a forest to the single device that `model` is on."""
    return forest_on_device([forest], Placement(backend, MeshShape()), [model.architecture], model.layer_dtype)
