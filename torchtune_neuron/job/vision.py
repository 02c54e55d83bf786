"""Decides whether a job's models get their vision towers, and refuses those that cannot read its images."""

import numpy as np

from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config import Config
from torchtune_neuron.config.method import Method
from torchtune_neuron.config.schema import vision_of
from torchtune_neuron.data.dataset import Data, is_streamed
from torchtune_neuron.images import load_image_processor
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.errors import UserError


def with_needed_vision(base: ModelSource, config: Config, method: Method, data: Data | None) -> ModelSource:
    """Adds the tower and the projector if the data has images. Otherwise they are only copied to the trained model.

    Where not all rows are known in advance, a `vision` key also says that images will come.
    """
    is_open_ended = data is None or is_streamed(config)
    if not ((data and data.has_images) or (is_open_ended and config.asked.get("vision") is not None)):
        if vision_of(config).train_tower:
            raise UserError("vision.train_tower is set, but the data has no images. Remove it.")
        return base
    if not base.with_head(method.head).architecture.head.writes_text:
        raise UserError("A reward model cannot be trained on images. Use dpo or kto, or remove the images.")
    return base.with_vision()


def seeing_like(model: ModelSource, role: str, base: ModelSource, chat_format: ChatFormat | None) -> ModelSource:
    """Returns a frozen model with its own tower, if the trained one has images. Both get the same tiles and tokens."""
    if not base.architecture.vision:
        return model
    if not model.has_vision:
        raise UserError(f"The data has images, but the {role} {model.name} takes none. Choose one that does.")
    model = model.with_vision()
    if _tiling(model) != _tiling(base) or (chat_format and not _takes_the_same_pixels(model, chat_format)):
        raise UserError(
            f"The {role} {model.name} cuts or normalises an image differently from the trained model, so the two "
            "cannot read the same tokens. Choose one with the same image processor."
        )
    return model


def _tiling(model: ModelSource) -> tuple[int, int | None]:
    """Returns the side of a token's square in pixels, and that of a tile if the tower takes only one size."""
    assert model.architecture.vision is not None
    tower = model.architecture.vision.tower
    is_fixed = tower.positions and tower.positions.kind == "square"
    return tower.patch * tower.merge, tower.positions.side * tower.patch if tower.positions and is_fixed else None


def _takes_the_same_pixels(model: ModelSource, chat_format: ChatFormat) -> bool:
    import PIL.Image

    ours = chat_format.require_image_processor()
    theirs = model.files and load_image_processor(model.files.folder, chat_format.tokenizer.named_tokens)
    if not theirs or type(theirs) is not type(ours):
        return False
    ramp = PIL.Image.linear_gradient("L").convert("RGB")
    layout = ours.layout(ramp.height, ramp.width)
    return np.allclose(ours.pixels(ramp, layout)[0], theirs.pixels(ramp, layout)[0], atol=1e-4)
