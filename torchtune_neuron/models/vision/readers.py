"""Finds the reader of a multimodal config.json's vision tower."""

from collections.abc import Callable
from typing import NamedTuple

from torchtune_neuron.models.family import reading
from torchtune_neuron.models.hf_config import HFConfig, require
from torchtune_neuron.models.vision import gemma4, pixtral, qwen, siglip
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.vision_specs import VisionSpec


class VisionFamily(NamedTuple):
    read: Callable[[HFConfig, Architecture], VisionSpec]  # from the whole config.json, and its text model
    tower_type: str | None = None  # the `model_type` of the tower, if transformers lets the config choose another


VISION_FAMILIES = {
    "idefics3": VisionFamily(siglip.read_idefics3),
    "gemma3": VisionFamily(siglip.read_gemma3, "siglip_vision_model"),
    "gemma4": VisionFamily(gemma4.read_gemma4),
    "gemma4_unified": VisionFamily(gemma4.read_gemma4_unified),
    "mistral3": VisionFamily(pixtral.read_mistral3, "pixtral"),
    "qwen2_5_vl": VisionFamily(qwen.read_qwen2_5_vl),
    "qwen3_vl": VisionFamily(qwen.read_qwen3_vl),
    "qwen3_5": VisionFamily(qwen.read_qwen3_5),
    "qwen3_5_moe": VisionFamily(qwen.read_qwen3_5),
}


def has_vision(config: HFConfig) -> bool:
    return config.get("model_type") in VISION_FAMILIES and isinstance(config.get("vision_config"), dict)


def read_vision(config: HFConfig, text: Architecture, origin: str) -> VisionSpec:
    family = VISION_FAMILIES[config["model_type"]]
    with reading(f"{origin} (vision)"):
        if family.tower_type:
            require(config["vision_config"], "model_type", family.tower_type)
        return family.read(config, text)
