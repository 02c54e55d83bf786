"""Tells a row's shape from its columns, and reads it as a chat, a pair of chats, text or token ids."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.cells import as_reasoning_switch, as_structure, as_text, as_truth, is_missing
from torchtune_neuron.data.messages import holds_messages, read_messages, with_reasoning
from torchtune_neuron.data.row_format import RowFormat
from torchtune_neuron.data.rows import BadRow, require_utf8, require_value
from torchtune_neuron.data.suggestions import suggest_mapping, unused_label
from torchtune_neuron.data.tools import read_tools
from torchtune_neuron.errors import UserError, suggest
from torchtune_neuron.tokenizers.template import Message


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    context: int = 0  # this many messages are the prompt, whatever their roles
    variables: dict[str, Any] | None = None  # for the chat template
    label: Any = None  # False marks a bad answer, as in KTO's data
    lost_its_system_prompt: bool = False  # to `dataset.system_prompt`


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


class Pretokenized(NamedTuple):
    ids: list[int]
    trained: list[bool]


Example = Chat | Pair | Pretokenized | str
Cells = dict[str, Any]


def _said(role: str, value: Any) -> list[Message]:
    """Reads a cell as one message of `role`, or as the messages that it holds."""
    return read_messages(value, role) if holds_messages(value) else [{"role": role, "content": as_text(value)}]


def _with_history(cells: Cells, messages: list[Message]) -> list[Message]:
    """Inserts the row's earlier turns, after any system prompt."""
    history = as_structure(cells.get("history") or [], "history")
    if holds_messages(history):
        earlier = read_messages(history, "history")
    elif isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        earlier = [each for asked, answer in history for each in _said("user", asked) + _said("assistant", answer)]
    else:
        raise BadRow("'history' must be a list of [question, answer] pairs, or of messages")
    has_system = bool(messages) and messages[0]["role"] == "system"
    return messages[:has_system] + earlier + messages[has_system:]


def _prompt(cells: Cells, given: Any) -> list[Message]:
    prompt = _said("user", given)
    if prompt and (context := as_text(cells.get("context", ""))).strip():
        prompt[-1]["content"] += "\n\n" + context
    return prompt


def _conversation(cells: Cells) -> Chat:
    return Chat(read_messages(cells["messages"], "messages"))


def _exchange(cells: Cells) -> Chat:
    prompt, answer = _prompt(cells, cells["prompt"]), _said("assistant", cells["completion"])
    if answer and (reasoning := cells.get("reasoning")) and as_reasoning_switch(reasoning) is None:
        answer[0] = with_reasoning(answer[0], as_text(reasoning))
    asked = _with_history(cells, prompt)
    return Chat(asked + answer, context=len(prompt) if len(asked) == len(prompt) else 0)


def _alpaca_prompt(instruction: str, context: str) -> str:
    """The prompt format of Stanford Alpaca (Taori et al. 2023), which must be kept to the letter."""
    paired = ", paired with an input that provides further context" if context else ""
    opening = f"Below is an instruction that describes a task{paired}."
    sections = {"Instruction": instruction, **({"Input": context} if context else {}), "Response": ""}
    body = "".join(f"\n\n### {name}:\n{text}" for name, text in sections.items())
    return f"{opening} Write a response that appropriately completes the request.{body}"


def _pair(cells: Cells) -> Pair:
    chosen, rejected = (_transcript(cells[side]) or _said("assistant", cells[side]) for side in ("chosen", "rejected"))
    given = cells.get("prompt")
    tools = None
    if isinstance(given, dict) and "messages" in given:  # OpenAI's form
        given, tools = given["messages"], read_tools(given.get("tools"))
    if chosen[0]["role"] == "assistant":
        if given is None:
            raise BadRow("the answers have no prompt. Add a 'prompt' column, or map one with columns.prompt")
        prompt = _transcript(given) or _prompt(cells, given)
        chosen, rejected = prompt + chosen, prompt + rejected
    elif isinstance(given, list) and (prompt := _said("user", given)) != chosen[: len(prompt)]:
        raise BadRow("'chosen' starts with a prompt of its own that differs from 'prompt'")
    chosen, rejected = _with_history(cells, chosen), _with_history(cells, rejected)
    shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    if shared is None:
        shared = min(len(chosen), len(rejected)) - 1
    if not all(side[shared]["role"] == "assistant" for side in (chosen, rejected)):
        raise BadRow(f"chosen and rejected must first differ in an answer, but differ in message {shared + 1}")
    return Pair(Chat(chosen, tools, shared), Chat(rejected, tools, shared))


def _transcript(value: Any) -> list[Message] | None:
    """Splits a dialogue that is one string, as in Anthropic's HH-RLHF. None for anything else."""
    if not (isinstance(value, str) and value.startswith("\n\nHuman:")):
        return None
    parts = re.split(r"\n\n(Human|Assistant): ?", value.removesuffix("\n\nAssistant:"))[1:]
    return read_messages([{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)], "chosen")


def _pretokenized(cells: Cells) -> Pretokenized:
    lists = {name: as_structure(value, name) for name, value in cells.items()}
    ids = lists["input_ids"]
    for name, values in lists.items():
        if not isinstance(values, list) or not set(map(type, values)) <= {int, bool} or len(values) != len(ids):
            raise BadRow(f"'{name}' must be a list of whole numbers, one for each of input_ids")
    labels = lists.get("labels", ids)
    if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
        raise BadRow("each of 'labels' must be -100 or the id at the same place; do not shift them")
    ones = [1] * len(ids)
    columns = zip(ids, labels, lists.get("trained", ones), lists.get("attention_mask", ones), strict=True)
    kept = [(token, label != -100 and bool(trained)) for token, label, trained, real in columns if real]
    return Pretokenized([token for token, _ in kept], [trained for _, trained in kept])


def _system_prompt(value: Any) -> str:
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](text|type)["']\s*:""", value):  # blocks, in a CSV cell
        value = as_structure(value, "system")
    if holds_messages(value):
        return "\n\n".join(message["content"] for message in read_messages(value, "system"))
    return "\n".join(value) if isinstance(value, list) and all(isinstance(x, str) for x in value) else as_text(value)


def _variables(cells: Cells) -> dict[str, Any] | None:
    """What the row tells the chat template."""
    given = as_structure(cells.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(given, dict):
        raise BadRow("'chat_template_kwargs' must be an object, such as {\"enable_thinking\": false}")
    for name in ("enable_thinking", "reasoning"):
        given = (as_reasoning_switch(cells[name]) or {}) | given if name in cells else given
    return {name: value for name, value in given.items() if value is not None} or None


def _label(cells: Cells, chat: Chat) -> Any:
    """Returns False for a bad answer, 0 for a label that may mean one, and otherwise None."""
    label = cells.get("label")
    if label is None or not chat.messages:
        return None
    answer = chat.messages[-1]["content"].strip(" .")
    if label is False or str(label).strip().lower() == "false":
        return None if as_truth(answer) is False else False
    return 0 if label in (0, "0") and answer != "0" else None


class Shape(NamedTuple):
    name: str
    read: Callable[[Cells], Example]
    required: dict[str, str]  # what the reader calls a column -> the names that it goes by
    optional: dict[str, str]


_CHAT = {
    "system": "system system_prompt system_instruction systeminstruction",
    "tools": "tools functions toolconfig",
    "chat_template_kwargs": "chat_template_kwargs",
    "enable_thinking": "enable_thinking",
}
_LABELLED = {**_CHAT, "label": "label kto_tag"}
_ANSWER = "completion output response answer"
_EXCHANGE = _LABELLED | {"context": "context input", "history": "history", "reasoning": "reasoning reasoning_content"}
_PAIR = Shape(
    "preference pairs",
    _pair,
    {"chosen": "chosen preferred_output response_j", "rejected": "rejected non_preferred_output response_k"},
    {"prompt": "prompt question instruction input conversations messages", "context": "input", "history": "history"}
    | _CHAT,
)
_MESSAGES = Shape("messages", _conversation, {"messages": "messages"}, _LABELLED)
_SHAPES = (
    Shape(
        "token ids",
        _pretokenized,
        {"input_ids": "input_ids tokens"},
        {
            "labels": "labels",
            "trained": "trained assistant_masks completion_mask loss_mask",
            "attention_mask": "attention_mask",
        },
    ),
    _PAIR,
    _MESSAGES,
    Shape("ShareGPT", _conversation, {"messages": "conversations conversation"}, _LABELLED),
    Shape("Alpaca or Dolly", _exchange, {"prompt": "instruction", "completion": _ANSWER}, _EXCHANGE),
    Shape("prompt and answer", _exchange, {"prompt": "prompt question input", "completion": _ANSWER}, _EXCHANGE),
    Shape("plain text", lambda cells: as_text(cells["text"]), {"text": "text"}, {}),
    Shape("Gemini", _conversation, {"messages": "contents"}, _LABELLED),
)


def _question(cells: Cells) -> Chat:
    return Chat(_with_history(cells, _prompt(cells, cells["prompt"])))


# Where only prompts are read, a row needs no answer, and a column named `prompt` comes before any other.
_ASKING = _CHAT | {"context": "context input", "history": "history"}
_PROMPT_SHAPES = (
    Shape("prompts", _question, {"prompt": "prompt"}, _ASKING),
    *(shape for shape in _SHAPES if shape.read is not _exchange and shape.name != "plain text"),
    Shape("prompts", _question, {"prompt": "instruction question problem input"}, _ASKING),
    *(shape for shape in _SHAPES if shape.name == "plain text"),
)
_OPTIONAL_ONLY = {*_EXCHANGE}
_KNOWN_NAMES = sorted(
    {name for shape in _SHAPES for names in (shape.required | shape.optional).values() for name in names.split()}
)


class ColumnMap(NamedTuple):
    shape: Shape
    columns: dict[str, str]  # what the reader calls a column -> the row's own name for it
    description: str
    doubt: str | None = None  # to warn of


class ShapeReader:
    def __init__(
        self, section: DatasetSection, *, kind: str = "kept", only_prompts: bool = False, key: str = "dataset"
    ) -> None:
        """`kind` says what is made of the rows, and `key` is the section's place in the config."""
        only_prompts = only_prompts or kind in ("prompts", "questions")
        self.ignored = frozenset(name.strip().lower() for name, column in section.columns.items() if not column)
        if section.format and (any(section.columns.values()) or section.prompt_style != "plain"):
            raise UserError(f"{key}.format says all that a row is made of. Remove {key}.columns and .prompt_style.")
        self._key = key
        self._format = RowFormat(section.format, f"{key}.format", only_prompts=only_prompts) if section.format else None
        self._section, self._shapes = section, _PROMPT_SHAPES if only_prompts else _SHAPES
        self._unmet = {role: name for role, name in section.columns.items() if name}  # by any row so far
        self._seen: list[str] = []
        self.layout_of = lru_cache(maxsize=256)(self._find_layout)
        for name in section.columns:
            if section.columns[name] and name not in _KNOWN_NAMES:
                backwards = section.columns[name] in _KNOWN_NAMES
                remedy = f"Write it as {section.columns[name]}: {name}." if backwards else suggest(name, _KNOWN_NAMES)
                raise UserError(f"Unknown key '{key}.columns.{name}'. {remedy}")

    def ignoring(self, name: str) -> str:
        """The override that ignores a column, or a key of the messages, on purpose."""
        return f"{self._key}.columns.{name}=''"

    def is_header(self, names: list[str]) -> bool:
        return self._format.is_header(names) if self._format else self.layout_of(tuple(names)) is not None

    def read(self, values: Any) -> tuple[Example, ColumnMap]:
        if isinstance(values, BadRow):
            raise values
        if isinstance(values, list) and values and isinstance(values[0], dict):
            values = {"messages": values}
        if not isinstance(values, dict):
            raise BadRow(f"a row must be an object with named columns, not {repr(values)[:80]}")
        if self._format:
            return self._formatted(self._format.apply(values), self._format.describe(list(values)))
        present = tuple(name for name, value in values.items() if not is_missing(value))
        layout = self.layout_of(present)
        if layout is None or (layout.shape.name == "plain text" and self._lacks_a_value(values)):
            if any(is_missing(value) and value is not None for value in values.values()):  # NaN is an empty cell
                return self.read({name: "" if value and is_missing(value) else value for name, value in values.items()})
            raise BadRow(self._unrecognised(values, present))
        if self._unmet:
            used = {name.strip().lower() for name in layout.columns.values()}
            self._unmet = {role: name for role, name in self._unmet.items() if name.strip().lower() not in used}
            self._seen = list(values)
            if self._shapes is _PROMPT_SHAPES:  # the rewards read an answer
                self._unmet = {role: name for role, name in self._unmet.items() if role not in _ANSWER.split()}
        cells = {role: require_value(name, values[name]) for role, name in layout.columns.items()}
        if self._section.prompt_style == "alpaca":
            if not isinstance(cells.get("prompt"), str):
                raise BadRow(f"prompt_style=alpaca needs an instruction as text, but this is {layout.description}")
            cells["prompt"] = _alpaca_prompt(cells["prompt"], as_text(cells.pop("context", "")))
        example = layout.shape.read(cells)
        for chat in example if isinstance(example, Pair) else [example] if isinstance(example, Chat) else []:
            chat.tools = chat.tools or read_tools(cells.get("tools"))
            chat.variables, chat.label = _variables(cells), _label(cells, chat)
            self._set_system_prompt(chat, _system_prompt(cells.get("system", "")))
        return example, layout

    def cell(self, values: Any, layout: ColumnMap, role: str) -> Any:
        """What a row that was read gives for a role such as "prompt", or None."""
        if self._format:
            return self._format.apply(values).get(role)
        return values.get(layout.columns.get(role)) if isinstance(values, dict) else None

    def answer_in(self, values: dict[str, Any]) -> Any:
        """A row's own answer: in the column that is mapped to one, or else in one that is named so."""
        spelled = {name.strip().lower(): value for name, value in values.items()}
        mapped = [name for role, name in self._section.columns.items() if role in _ANSWER.split()]
        names = (name.strip().lower() for name in (*mapped, "answer", "solution", *_ANSWER.split()))
        return next((spelled[name] for name in names if name in spelled), None)

    def require_mapped_columns(self) -> None:
        """Refuses, once all rows are read, a mapped column that none of them had."""
        for role, name in self._unmet.items() if self._seen else ():
            remedy = "Rows of this shape have no use for it." if name in self._seen else suggest(name, self._seen)
            raise UserError(f"{self._key}.columns.{role} is '{name}', but no row gives that column. {remedy}")

    def _formatted(self, texts: dict[str, str], description: str) -> tuple[Example, ColumnMap]:
        layout = ColumnMap(_MESSAGES, {role: role for role in texts}, description)
        if "text" in texts:
            return texts["text"], layout
        chats = []
        for role in ("chosen", "rejected") if {"chosen", "rejected"} <= texts.keys() else ("completion",):
            turns = {"user": texts["prompt"]} | ({"assistant": texts[role]} if role in texts else {})
            chats.append(chat := Chat([{"role": who, "content": text} for who, text in turns.items()], context=1))
            chat.label = _label(texts, chat)
            self._set_system_prompt(chat, texts.get("system", ""))
        return Pair(*chats) if len(chats) == 2 else chats[0], layout

    def _lacks_a_value(self, values: dict[str, Any]) -> bool:
        whole = self.layout_of(tuple(values))
        return whole is not None and whole.shape.name != "plain text"

    def _set_system_prompt(self, chat: Chat, from_row: str) -> None:
        has_one = bool(chat.messages) and chat.messages[0]["role"] == "system"
        prompt = self._section.system_prompt
        if prompt is None and (has_one or not from_row.strip()):
            return
        own = chat.messages[0]["content"] if has_one else from_row
        chat.lost_its_system_prompt = prompt is not None and own.strip() not in ("", prompt.strip())
        system = [{"role": "system", "content": from_row if prompt is None else prompt}] if prompt != "" else []
        chat.messages = system + chat.messages[has_one:]
        chat.context += len(system) - has_one if chat.context else 0

    def _find_layout(self, names: tuple[str, ...]) -> ColumnMap | None:
        own = {re.sub(r"[\s-]+", "_", name.strip().lower()): name for name in names}
        spelled = {name.strip().lower(): name for name in names}
        wanted = {role: name for role, name in self._section.columns.items() if name}
        unwanted = self._section.columns.keys() - wanted.keys()
        if any(name.strip().lower() not in spelled for role, name in wanted.items() if role not in _OPTIONAL_ONLY):
            return None
        mapped = {role: spelled[key] for role, name in wanted.items() if (key := name.strip().lower()) in spelled}
        available = {role: name for role, name in own.items() if name not in mapped.values()} | mapped
        # A shape that the user's mapping spells out comes before one that the other columns happen to form.
        for pool, shape in ((pool, shape) for pool in (mapped, available) for shape in self._shapes):
            if all(any(alias in pool for alias in aliases.split()) for aliases in shape.required.values()):
                columns: dict[str, str] = {}
                for role, aliases in (shape.required | shape.optional).items():
                    found = [each[alias] for each in (mapped, available) for alias in aliases.split() if alias in each]
                    unused = [name for name in found if name not in columns.values()]
                    if unused and (role in shape.required or role not in unwanted):
                        columns[role] = unused[0]
                ignored = ", ".join(name for name in names if name not in columns.values())
                used = ", ".join(columns.values())
                description = f"{shape.name} (columns: {used}{ignored and '; ignored: ' + ignored})"
                is_guessed_text = shape.name == "plain text" and not wanted and self._shapes is _SHAPES
                doubt = unused_label(columns["text"], names, self._key) if is_guessed_text else None
                return ColumnMap(shape, columns, description, doubt)
        return None

    def _unrecognised(self, values: dict[str, Any], present: tuple[str, ...]) -> str:
        if self.layout_of(tuple(values)):
            return f"{', '.join(repr(name) for name in values if name not in present)} is null"
        require_utf8(" ".join(values))
        mapping = f" with {self._key}.columns={self._section.columns}" if self._section.columns else ""
        return (
            f"its columns {list(values)[:30]} form no known shape{mapping}. Say which is which, for example"
            f"{' in place of that' * bool(mapping)}:\n  {suggest_mapping(values, self._key)}\n"
            "The names to map are prompt, completion, messages, text, chosen, rejected, system and tools"
        )
