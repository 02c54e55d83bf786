"""Reads a prompt that is given on its own, by a command or from Python, and not as a dataset's row."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.chat_images import attach_images
from torchtune_neuron.data.shapes.image_loader import ImageLoader, WebAddress
from torchtune_neuron.data.shapes.messages import read_messages
from torchtune_neuron.tokenizers.template import Message


def read_prompt(prompt: Any, images: Sequence[Any] = (), loader: ImageLoader | None = None) -> list[Message]:
    """Returns a question or a chat as messages, with its own images and `images` loaded. Raises `BadRow`.

    Paths are relative to the current folder. A `loader` that several prompts share reads each file once.
    """
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else read_messages(prompt, "prompt")
    if not messages:
        raise BadRow("it has no message")
    try:
        return attach_images(messages, images, partial((loader or ImageLoader()).load, folder=Path()))
    except WebAddress as problem:
        raise BadRow(f"{problem}. Download it, and give its path") from None
