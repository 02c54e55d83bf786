"""Renders chats that have images.

A message's content is always text. It has an `IMAGE_MARK` where each image stands, and the message's `images` are their
sources, in order.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from torchtune_neuron.images import Image, ImageProcessor, ImageSource
from torchtune_neuron.tokenizers.template import Message, TemplateRefusal

IMAGE_MARK = "\ufdd0"  # a code point that Unicode reserves for a program's internal use
_MARK = "Zq7markZq7"


class ImageForm(NamedTuple):
    """How a template expects content to be passed."""

    knows_images: bool  # whether it writes a placeholder for a part of type "image"
    needs_parts: bool  # whether it leaves out content that is a plain string

    def apply(self, message: Message, processor: ImageProcessor) -> Message:
        if "images" not in message:
            is_text = self.needs_parts and isinstance(message.get("content"), str)
            return message | {"content": [{"type": "text", "text": message["content"]}]} if is_text else message
        bare = {key: value for key, value in message.items() if key != "images"}
        if self.knows_images:
            return bare | {"content": content_parts(message)}
        return bare | {"content": message["content"].replace(IMAGE_MARK, processor.marked_placeholder)}


def find_image_form(render: Callable[[list[Message]], str], processor: ImageProcessor) -> ImageForm:
    def written(content: Any) -> str:
        with suppress(TemplateRefusal):
            return render([{"role": "user", "content": content}])
        return ""

    text = written([{"type": "image"}, {"type": "text", "text": _MARK}])
    knows_images = _MARK in text and text.count(processor.placeholder) == 1
    return ImageForm(knows_images, needs_parts=knows_images and _MARK not in written(_MARK))


def sources_of(messages: Sequence[Message]) -> list[ImageSource]:
    return [source for message in messages for source in message.get("images", ())]


def content_parts(message: Message) -> list[dict[str, Any]]:
    """Returns a message's content as transformers' parts. An image's part says only where it stands."""
    first, *others = message["content"].split(IMAGE_MARK)
    parts = chain(
        [{"type": "text", "text": first}], *([{"type": "image"}, {"type": "text", "text": t}] for t in others)
    )
    return [part for part in parts if part.get("text") != ""]


def expanded(text: str, images: list[Image], processor: ImageProcessor) -> str:
    """Replaces each placeholder. This precedes tokenizing, as Gemma 3's newlines merge with the template's."""
    first, *others = text.split(processor.placeholder)
    if len(others) < len(images):
        raise TemplateRefusal(
            f"the chat template writes {len(others)} of the {len(images)} images. Put each image in a user's message"
        )
    if len(others) > len(images) or (processor.feature_token in "".join([first, *others])):
        typed = processor.placeholder if len(others) > len(images) else processor.feature_token
        raise TemplateRefusal(f"the text contains {typed}, which stands for an image that is not there. Remove it")
    return first + "".join(image.text + after for image, after in zip(images, others, strict=True))
