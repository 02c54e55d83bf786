"""The columns that a line of `tune generate --file` takes from its row. `shapes/generated.py` reads such lines."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchtune_neuron.config.row_kinds import RowKind
from torchtune_neuron.config.schema import Config, DatasetSection
from torchtune_neuron.data.encoding.method_rows import ends_in_the_start_of_an_answer, with_parts, without_bytes
from torchtune_neuron.data.options import encoder_for, sections_of
from torchtune_neuron.data.readers.rows import BadRow, Row, Unreadable
from torchtune_neuron.data.readers.sources import open_source
from torchtune_neuron.data.shapes.cells import is_blank, is_missing
from torchtune_neuron.data.shapes.column_names import plain_name
from torchtune_neuron.data.shapes.examples import Chat, Pair
from torchtune_neuron.data.shapes.generated import PARTS_OF_THE_ANSWER
from torchtune_neuron.data.shapes.layouts import ANSWER_NAMES, ColumnMap
from torchtune_neuron.data.shapes.marks import LeftOut
from torchtune_neuron.data.shapes.messages import holds_messages
from torchtune_neuron.data.shapes.shape_reader import ShapeReader
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.image_parts import content_parts, sources_of
from torchtune_neuron.tokenizers.message_form import ObjectResult
from torchtune_neuron.tokenizers.template import Message

# A source's column of one of these names would be taken for the generated answer, or for a fact about it.
_TAKEN = (*ANSWER_NAMES, *PARTS_OF_THE_ANSWER, "row", "stop_reason", "reward", "reasoning_content", "label", "kto_tag")


@dataclass
class AskedRow:
    number: int
    kept: dict[str, Any]  # the line's columns, except those about the generated answer
    prompt: Any = None  # text or messages, as a reward gets it
    columns: dict[str, Any] = field(default_factory=dict)  # as a reward gets them: `answer` is the row's own
    tools: list[Any] | None = None
    is_continued: bool = True  # whether the answer continues a text or a message, and so has no parts of its own


def asked_rows(config: Config, kind: RowKind, chat_format: ChatFormat, part: int = 0) -> Iterator[AskedRow]:
    """Yields every row of one of the config's datasets, including those that have no usable prompt."""
    section, key = sections_of(config, "dataset")[part]
    shapes = encoder_for(section, key, config, chat_format, config.max_seq_len or 1, kind).shapes
    source = open_source(section, chat_format.tokenizer, held_out=True, to_score=True)
    for number, row in source.rows(shapes.is_header, lambda reason, place: None):
        yield _asked(number, row, shapes, section)


def _asked(number: int, row: Row, shapes: ShapeReader, section: DatasetSection) -> AskedRow:
    values = row.values
    given = values if isinstance(values, dict) else {}
    columns = {
        name: None if is_missing(value) or isinstance(value, Unreadable) else value for name, value in given.items()
    }
    try:
        example, layout = shapes.load(row)
    except (BadRow, LeftOut):
        return AskedRow(number, renamed(columns, _TAKEN))
    example = example.chosen if isinstance(example, Pair) else example
    asked, others, own = AskedRow(number, {}), dict(columns), None
    if isinstance(example, Chat):
        asked.is_continued, asked.tools = ends_in_the_start_of_an_answer(example), example.tools
        if not asked.is_continued and example.messages and example.messages[-1]["role"] == "assistant":
            own = example.messages.pop()
        cell = shapes.cell(values, layout, "prompt")
        asked.prompt = cell if isinstance(cell, str) and not asked.is_continued else example.messages
        others = _beside_the_chat(others, example, layout, section)
        if example.listed_images and (found := shapes.images.columns.find(given)):  # the prompt now has these images
            others = {name: value for name, value in others.items() if name not in found.columns}
        asked.kept = _chat_columns(example, cell, others.get("system"))
    elif isinstance(example, str):
        asked.prompt, asked.kept = example, {"text": example}
    else:  # token ids, whose prompt the caller can decode
        others = renamed(others, ("text",))

    name = shapes.answer_column(columns)
    expected = columns.get(name or "")
    if is_blank(expected):
        expected = own["content"] if own else shapes.cell(values, layout, "completion")
    elif name in ("expected", *ANSWER_NAMES):
        del others[name]
    if expected is not None:
        asked.kept["expected"] = expected
    if own and own != {"role": "assistant", "content": expected}:
        asked.kept["expected_message"] = _as_json(own)
    others = {name: value for name, value in others.items() if name not in asked.kept or asked.kept[name] != value}
    asked.kept |= renamed(others, (*_TAKEN, *asked.kept, "prompt"))
    asked.columns = {name: value for name, value in columns.items() if name != "prompt"}
    if name or expected is not None:
        asked.columns["answer"] = expected
    if isinstance(example, Chat) and (sources := sources_of(example.messages)):  # as rewards get them in GRPO
        asked.prompt = list(map(with_parts, example.messages))
        asked.columns = without_bytes(asked.columns) | {"images": [str(source.file()) for source in sources]}
    return asked


def _beside_the_chat(columns: dict[str, Any], chat: Chat, layout: ColumnMap, section: DatasetSection) -> dict[str, Any]:
    """Returns the columns that the chat's prompt and answer do not replace."""
    replaced = {layout.columns.get(role) for role in ("messages", "chosen", "tools", "chat_template_kwargs")}
    if not isinstance(columns.get("prompt"), str):
        replaced.add("prompt")
    others = {name: value for name, value in columns.items() if name not in replaced}
    is_system_read = layout.columns.get("system") == "system" and section.system_prompt is None
    return others if is_system_read else renamed(others, ("system",))


def _chat_columns(chat: Chat, cell: Any, system: Any) -> dict[str, Any]:
    """Returns the columns that give the whole prompt. It stays text if it was text, and `system` has the rest."""
    prompt: Any = list(map(_as_json, chat.messages))
    turns = prompt[1:] if prompt[:1] == [{"role": "system", "content": system}] else prompt
    if isinstance(cell, str) and len(turns) == 1 and turns[0] == {"role": "user", "content": turns[0]["content"]}:
        text = turns[0]["content"]
        prompt = text if isinstance(text, str) and not holds_messages(text) else prompt
    columns = {"prompt": prompt, "tools": chat.tools, "chat_template_kwargs": chat.variables}
    return {name: value for name, value in columns.items() if value is not None}


def _as_json(message: Message) -> Message:
    """Returns a message as a file would give it."""
    plain = {key: value for key, value in message.items() if key not in ("thinking", "weight_keys", "images")}
    if isinstance(message["content"], ObjectResult):
        plain["content"] = json.loads(message["content"])
    if "images" in message:
        places = (_place_of(source.location) for source in message["images"])
        parts = content_parts(message)
        plain["content"] = [part | {"image": next(places)} if part["type"] == "image" else part for part in parts]
    return plain


def _place_of(image: Path | bytes) -> str:
    return str(image) if isinstance(image, Path) else f"data:;base64,{base64.b64encode(image).decode()}"


def renamed(columns: dict[str, Any], taken: tuple[str, ...]) -> dict[str, Any]:
    """Puts `source_` before each name that is taken."""
    kept: dict[str, Any] = {}
    for name, value in columns.items():
        new = name
        while plain_name(new) in taken or (new != name and new in columns):
            new = f"source_{new}"
        kept[new] = value
    return kept
