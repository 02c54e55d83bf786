"""Builds a forest from samples and moves it to a device, for inference."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchtune_neuron.backends import Backend
from torchtune_neuron.forest import Forest, Sample, Targets, TokenSequence, build_forest
from torchtune_neuron.forest.forest import Shape
from torchtune_neuron.forest.sample import PlacedImage
from torchtune_neuron.modules import TargetLogits, TransformerDecoder
from torchtune_neuron.parallel.forests import forest_on_device
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.parallel.placement import Placement


def prompt_sample(index: int, prompt: Sequence[int], images: tuple[PlacedImage, ...] = ()) -> Sample:
    """Returns a prompt as a sample. Its one target is a placeholder, which marks where to predict from."""
    return Sample([TokenSequence(np.r_[prompt, 0], np.r_[np.zeros(len(prompt)), 1], images=images)], index)


def host_forest(samples: Sequence[Sample], backend: Backend) -> Forest:
    """Builds the samples' forest on the host, padded as the device's attention kernel requires."""

    def padded(shape: Shape) -> Shape:
        return shape._replace(slots=max(shape.slots + -shape.slots % backend.slot_multiple, backend.fewest_slots))

    return build_forest(samples, pad=padded)


def to_device(forest: Forest, model: TransformerDecoder, backend: Backend) -> Forest:
    """Moves a forest to the single device that `model` is on."""
    return forest_on_device([forest], Placement(backend, MeshShape()), [model.architecture], model.layer_dtype)


def bare_forest(targets: Tensor) -> Forest:
    """Returns a forest with targets at these slots, [1, m]. The caller sets tokens, positions, attention and paths."""
    return Forest(targets, targets, targets, Targets(*[targets] * 4), targets[0], targets[0])


def all_logits(logits: TargetLogits) -> Tensor:
    return logits.at(slice(None))
