"""Finds a model's image processor from the settings in its folder."""

from collections.abc import Mapping
from pathlib import Path

from torchtune_neuron.images.gemma import Gemma3Processor, Gemma4Processor
from torchtune_neuron.images.idefics3 import Idefics3Processor
from torchtune_neuron.images.pixtral import PixtralProcessor
from torchtune_neuron.images.processor import ImageProcessor
from torchtune_neuron.images.qwen import QwenProcessor
from torchtune_neuron.images.settings import Settings
from torchtune_neuron.utils.files import read_json_if_present

_PROCESSORS: dict[str, type[ImageProcessor]] = {  # by the start of `image_processor_type`
    "Idefics3": Idefics3Processor,
    "SmolVLM": Idefics3Processor,
    "Qwen2VL": QwenProcessor,
    "Qwen2_5_VL": QwenProcessor,
    "Gemma3": Gemma3Processor,
    "Gemma4": Gemma4Processor,
    "Gemma4Unified": Gemma4Processor,
    "Pixtral": PixtralProcessor,
}


def load_image_processor(folder: Path, named_tokens: Mapping[str, str] | None = None) -> ImageProcessor | None:
    """Returns None for a text model, or if the folder has no settings of a known processor.

    `named_tokens` are the tokenizer's, which is where Gemma names its image tokens.
    """
    config = read_json_if_present(folder / "config.json")  # an adapter has none
    if config and not config.get("vision_config"):
        return None
    settings = Settings.read(folder)
    kind = _PROCESSORS.get(str(settings.image.get("image_processor_type")).partition("ImageProcessor")[0])
    return kind(settings, dict(named_tokens or {})) if kind else None
