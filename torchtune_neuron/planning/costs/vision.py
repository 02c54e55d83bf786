"""Estimates what a vision tower and its projector add: weights, activations and FLOPs."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import nn

from torchtune_neuron.images import Image
from torchtune_neuron.modules.linked import FIXED
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.modules.vision.vision import Vision
from torchtune_neuron.modules.vision_specs import VisionSpec
from torchtune_neuron.planning.costs.memory_inputs import MemoryInputs


class VisionCounts(NamedTuple):
    """Parameters."""

    whole: int = 0  # frozen, and held whole by every device
    sharded: int = 0  # held like the embeddings. Without LoRA, these are trained
    adapters: int = 0

    @classmethod
    def of(cls, spec: VisionSpec | None, lora_spec: LoRASpec | None, *, trains_tower: bool) -> "VisionCounts":
        if not spec:
            return cls()
        vision = _on_meta(spec)
        tower, projector = _parameters(vision.tower), _parameters(vision.projector)
        if not trains_tower:
            return cls(whole=tower + projector) if lora_spec else cls(whole=tower, sharded=projector)
        if not lora_spec:
            return cls(sharded=tower + projector)
        shapes = [(outputs, layer.inputs) for _, layer in vision.adaptable() for outputs in layer.parts.values()]
        magnitudes = sum(outputs for outputs, _ in shapes) if lora_spec.dora else 0
        return cls(sharded=tower + projector, adapters=lora_spec.rank * sum(map(sum, shapes)) + magnitudes)

    @classmethod
    def of_trained_model(cls, inputs: MemoryInputs) -> "VisionCounts":
        return cls.of(inputs.architecture.vision, inputs.lora_spec, trains_tower=inputs.trains_tower)


def whole_bytes(inputs: MemoryInputs) -> float:
    """Returns the bytes of the frozen towers, which are never sharded: the trained model's, and any teacher's."""
    size = inputs.compute_size if inputs.lora_spec else inputs.trained_size
    of_others = sum(_parameters(_on_meta(model.vision)) for model in inputs.frozen_models if model.vision)
    return VisionCounts.of_trained_model(inputs).whole * size + of_others * inputs.compute_size


class VisionBytes(NamedTuple):
    """The activations of a pass's images."""

    kept: float = 0  # until the text's backward has ended
    in_forward: float = 0  # the peak before the text's forward begins
    in_backward: float = 0  # the peak after the text's backward

    @classmethod
    def of(cls, inputs: MemoryInputs) -> "VisionBytes":
        spec, images, narrow = inputs.architecture.vision, inputs.images, inputs.compute_size
        if not (spec and images):
            return cls()
        scale = inputs.tokens / images.slots
        features = scale * images.features
        # The projector keeps its input, and those of its norm, its activation and its last layer.
        projector = spec.projector
        numbers = spec.output_width * (2 if projector.norm else 1) + 2 * spec.levels * projector.mlp_width
        in_projector = narrow * features * (numbers + 2 * spec.feature_width)
        if not inputs.trains_tower:
            kept = 0 if inputs.lora_spec else narrow * features * numbers
            towers = filter(None, [spec, *(model.vision for model in inputs.frozen_models)])
            working = max(tower.tower_working_bytes(images.largest, narrow) for tower in towers)
            outputs = narrow * features * (spec.feature_width if inputs.lora_spec else spec.output_width)
            return cls(kept, working + outputs, 0) if inputs.lora_spec else cls(kept, working + outputs, in_projector)
        tower, recomputes = spec.tower, bool(inputs.checkpointing)
        patches = scale * sum(map(tower.patches, images.tiles))
        # The residual stream has the dtype of the weights. A block keeps it twice, or once if it is recomputed.
        stream = narrow if inputs.lora_spec or inputs.is_fsdp else inputs.trained_size
        streams = tower.width * patches * (1 + len(tower.blocks) * (1 if recomputes else 2))
        at_the_peak = scale * spec.tower_kept_bytes(images.tiles, narrow, recomputes=recomputes)
        at_the_peak += streams * (stream - narrow)
        kept = streams * stream + narrow * patches * tower.patch_inputs if recomputes else at_the_peak
        gradients = patches * (stream * tower.width + narrow * max((b.mlp_width for b in tower.blocks), default=0))
        return cls(kept + narrow * features * numbers, 0, at_the_peak + gradients)


def pass_flops(spec: VisionSpec, images: Sequence[Image], *, trains_tower: bool, is_lora: bool) -> float:
    """Returns the FLOPs of forward and backward that a pass spends on its images, apart from a frozen tower's."""
    projector = sum(spec.projector_flops(image.tokens) for image in images)
    if not trains_tower:
        return 0 if is_lora else 2 * projector  # nothing needs the gradient of its input
    return (2 if is_lora else 3) * (projector + sum(spec.tower_flops(image.tile_sizes) for image in images))


@cache
def _on_meta(spec: VisionSpec) -> Vision:
    with torch.device("meta"):
        return Vision(spec)


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for name, parameter in module.named_parameters() if not f".{name}".endswith(FIXED))
