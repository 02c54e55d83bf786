"""Puts a row's images where they stand in its chat."""

from collections.abc import Callable, Sequence
from typing import Any

from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.image_loader import reference_in
from torchtune_neuron.images import ImageSource
from torchtune_neuron.tokenizers.image_parts import IMAGE_MARK
from torchtune_neuron.tokenizers.template import Message

IMAGE_TAG = "<image>"  # where an image stands in the text of LLaVA's and LLaMA-Factory's rows


def attach_images(messages: list[Message], listed: Sequence[Any], load: Callable[[Any], ImageSource]) -> list[Message]:
    """Returns messages from `read_messages` with their images loaded. Raises `BadRow`.

    `listed` are the images that are given beside the chat. They fill its empty image parts or, if there are none, its
    `<image>` tags. Without either, they go before the first user's text.
    """
    parts = [part for message in messages for part in message.get("images", ())]
    if not parts and not listed:
        return messages
    if not parts:
        messages = _with_empty_parts(messages, len(listed))
        parts = [part for message in messages for part in message.get("images", ())]
    for number, message in enumerate(messages, 1):
        if "images" in message and message["role"] != "user":
            raise BadRow(f"message {number} is the {message['role']}'s and has an image. Only a user's message can")
        if message["content"].count(IMAGE_MARK) != len(message.get("images", ())):
            raise BadRow(f"message {number} contains the code point U+FDD0, which is not a character. Remove it")
    empty = [part for part in parts if is_empty_part(part)]
    if listed and not empty and list(map(load, listed)) == list(map(load, parts)):
        listed = []  # the list restates the parts
    if len(empty) != len(listed):
        raise BadRow(
            f"the chat has {_counted(len(empty), 'placeholder')} for images, but {_counted(len(listed), 'image')} "
            f"beside it. Give one image for each {IMAGE_TAG} tag or empty image part"
        )
    indices = [part.get("index") for part in empty]
    is_indexed = all(type(index) is int for index in indices) and sorted(indices) == list(range(len(listed)))
    remaining = iter([listed[index] for index in indices] if is_indexed else listed)
    return [
        message
        | {"images": tuple(load(next(remaining) if is_empty_part(part) else part) for part in message["images"])}
        if "images" in message
        else message
        for message in messages
    ]


def lacks_its_image(messages: list[Message]) -> bool:
    """Whether a chat without images has a tag where an image would stand, and not within a sentence about one."""
    texts = (message["content"].strip() for message in messages if message["role"] == "user")
    return any(text.startswith(IMAGE_TAG) or text.endswith(IMAGE_TAG) for text in texts)


def _with_empty_parts(messages: list[Message], count: int) -> list[Message]:
    if any(IMAGE_TAG in message["content"] for message in messages):
        return [
            message | {"content": message["content"].replace(IMAGE_TAG, IMAGE_MARK), "images": [{}] * tags}
            if (tags := message["content"].count(IMAGE_TAG))
            else message
            for message in messages
        ]
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise BadRow("the row has an image, but no user's message to put it in")
    opening: Message = {"content": IMAGE_MARK * count + messages[first]["content"], "images": [{}] * count}
    return [*messages[:first], messages[first] | opening, *messages[first + 1 :]]


def is_empty_part(part: Any) -> bool:
    return isinstance(part, dict) and reference_in(part) is None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
