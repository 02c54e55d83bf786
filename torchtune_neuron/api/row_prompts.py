"""Builds prompts from rows that a program passes in, as the model's training built them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.config.row_kinds import ROW_KINDS
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.config.typed import structure
from torchtune_neuron.data.encoding.method_rows import ends_in_the_start_of_an_answer
from torchtune_neuron.data.in_memory import numbered_rows
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.examples import Chat, chats_of
from torchtune_neuron.data.shapes.marks import LeftOut, Refused
from torchtune_neuron.data.shapes.row_images import RowImages
from torchtune_neuron.data.shapes.shape_reader import ShapeReader
from torchtune_neuron.generation.answering import Prompt, encode_prompt
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.images import BadImage
from torchtune_neuron.utils.errors import UserError


def prompts_of_rows(
    loaded: LoadedModel, prompting: Prompting, rows: Iterable[Any], system: str | None
) -> Iterator[Prompt]:
    """Yields each row's prompt, without any last answer. `system` replaces every row's system prompt."""
    if system is None and prompting.replaces_system_prompt:
        system = prompting.system_prompt or ""
    section = structure({"source": "rows", "system_prompt": system, **prompting.row_options}, DatasetSection, "dataset")
    images = RowImages(section, "dataset", refusal=None if loaded.model.vision else loaded.image_refusal)
    kind = ROW_KINDS["prompts" if prompting.context_is_for_rewards else "questions"]
    shapes, usual = ShapeReader(section, kind=kind, images=images), loaded.chat_format
    for _, row in numbered_rows(rows):
        try:
            chat = _question(chats_of(shapes.load(row)[0]))
        except (BadRow, BadImage, LeftOut, Refused) as problem:
            raise UserError(str(problem)) from None
        own = replace(loaded, chat_format=usual.with_defaults(usual.system_prompt, chat.variables))
        yield encode_prompt(own, chat.messages, chat.tools, system)


def _question(chats: list[Chat]) -> Chat:
    if not chats or not chats[0].messages or ends_in_the_start_of_an_answer(chats[0]):
        raise BadRow("the row must have a question, such as a 'prompt' column, or messages that end with one")
    chat = chats[0]
    return replace(chat, messages=chat.messages[:-1]) if chat.messages[-1]["role"] == "assistant" else chat
