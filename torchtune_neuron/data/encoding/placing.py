"""Finds where a chat's images lie among its tokens, for training and for generation alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchtune_neuron.forest.sample import PlacedImage
from torchtune_neuron.images import Image
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.template import Message, TemplateRefusal


def encode_with_images(
    chat_format: ChatFormat, messages: Sequence[Message], tools: list[Any] | None = None
) -> tuple[list[int], tuple[PlacedImage, ...]]:
    """Tokenizes a chat up to the start of the answer. Its images must have been loaded by `attach_images`."""
    ids = chat_format.tokenizer.encode(chat_format.render(messages, tools, prompt=True))
    return ids, place_images(ids, chat_format.images_of(messages), chat_format)


def place_images(
    ids: Sequence[int] | np.ndarray, images: Sequence[Image], chat_format: ChatFormat
) -> tuple[PlacedImage, ...]:
    """Places a chat's images in its tokens. If `ids` is only the start of the chat, later images are left out."""
    if not images:
        return ()
    token = chat_format.require_image_processor().feature_token
    free = np.flatnonzero(np.asarray(ids) == chat_format.tokenizer.whole_tokens[token])
    placed = []
    for image in images:
        if len(free) < image.tokens:
            break
        placed.append(PlacedImage(image, free[: image.tokens]))
        free = free[image.tokens :]
    if len(free):
        raise TemplateRefusal(f"the chat has {token} tokens that belong to no image")
    return tuple(placed)
