"""The types that rows are read into (a chat, a pair of chats, text or token ids), and a reader for each row shape."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.cells import as_reasoning_switch, as_structure, as_text, is_blank, shown
from torchtune_neuron.data.shapes.labels import Label
from torchtune_neuron.data.shapes.messages import (
    holds_image_blocks,
    holds_messages,
    read_messages,
    split_reasoning,
    with_reasoning,
)
from torchtune_neuron.data.shapes.tools import read_tools
from torchtune_neuron.tokenizers.template import Message


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    context: int = 0  # the number of leading messages that are never trained, whatever their roles
    variables: dict[str, Any] | None = None  # for the chat template
    label: Label | None = None
    lost_its_system_prompt: bool = False  # whether `dataset.system_prompt` replaced a different one
    listed_images: Sequence[Any] = ()  # as the row's columns give them


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


class Pretokenized(NamedTuple):
    ids: list[int]
    trained: list[bool]


Example = Chat | Pair | Pretokenized | str


def chats_of(example: Example) -> list[Chat]:
    if isinstance(example, Pair):
        return list(example)
    return [example] if isinstance(example, Chat) else []


class Cells(dict[str, Any]):
    """A row's cells by role ("prompt", "system", ...), with the keys to ignore in any messages that they contain."""

    def __init__(self, cells: dict[str, Any], ignored: frozenset[str]) -> None:
        super().__init__(cells)
        self.ignored = ignored
        self.unread: set[str] = set()  # roles that were not read, because the row's messages take precedence

    def messages(self, value: Any, column: str) -> list[Message]:
        return read_messages(value, column, self.ignored)

    def as_messages(self, role: str, value: Any) -> list[Message]:
        """Reads a cell as one message of `role`, or as the list of messages that it contains."""
        if holds_image_blocks(value):
            value = {"role": role, "content": value if isinstance(value, list) else [value]}
        return self.messages(value, role) if holds_messages(value) else [{"role": role, "content": as_text(value)}]


def _with_history(cells: Cells, messages: list[Message]) -> list[Message]:
    """Inserts the row's earlier turns, after any system prompt."""
    history = as_structure(cells.get("history") or [], "history")
    if holds_messages(history):
        earlier = cells.messages(history, "history")
    elif isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        earlier = []
        for question, answer in history:
            earlier += cells.as_messages("user", question) + cells.as_messages("assistant", answer)
    else:
        raise BadRow("'history' must be a list of [question, answer] pairs, or of messages")
    start = 1 if messages and messages[0]["role"] == "system" else 0
    return messages[:start] + earlier + messages[start:]


def _prompt(cells: Cells, given: Any) -> list[Message]:
    prompt = cells.as_messages("user", given)
    if prompt and (context := as_text(cells.get("context", ""))).strip():
        prompt[-1]["content"] += "\n\n" + context
    return prompt


def read_conversation(cells: Cells) -> Chat:
    cells.unread.add("reasoning")
    return Chat(cells.messages(cells["messages"], "messages"))


def read_exchange(cells: Cells) -> Chat:
    return _exchange(cells, _prompt(cells, cells["prompt"]), cells.as_messages("assistant", cells["completion"]))


def _exchange(cells: Cells, prompt: list[Message], answer: list[Message]) -> Chat:
    if answer and (reasoning := cells.get("reasoning")) and as_reasoning_switch(reasoning) is None:
        answer[0] = with_reasoning(answer[0], as_text(reasoning))
    earlier = _with_history(cells, prompt)
    return Chat(earlier + answer, context=len(prompt) if len(earlier) == len(prompt) else 0)


def read_formatted(cells: Cells) -> Example:
    """Reads a row whose prompt and answers `dataset.format` has built. They stay text, even if they look like JSON."""
    if "text" in cells:
        return cells["text"]
    prompt: list[Message] = [{"role": "user", "content": cells["prompt"]}]
    if "completion" in cells:
        return _exchange(cells, prompt, [{"role": "assistant", "content": cells["completion"]}])
    cells.unread.add("reasoning")
    prompt = _with_history(cells, prompt)
    if not cells.keys() >= {"chosen", "rejected"}:
        return Chat(prompt, context=len(prompt))
    answers = ({"role": "assistant", "content": cells[side]} for side in ("chosen", "rejected"))
    return Pair(*(Chat([*prompt, answer], context=len(prompt)) for answer in answers))


def add_reasoning(chat: Chat, cells: Cells) -> None:
    """Attaches the row's reasoning column to the chat's last message, if that is an answer without reasoning."""
    if not chat.messages or is_blank(reasoning := cells.get("reasoning")) or as_reasoning_switch(reasoning) is not None:
        return
    if (last := chat.messages[-1])["role"] == "assistant" and not split_reasoning(last)[0]:
        chat.messages[-1] = with_reasoning(last, as_text(reasoning))
        cells.unread.discard("reasoning")


def read_question(cells: Cells) -> Chat:
    """Reads a prompt that has no answer. If it ends with an assistant message, that is the start of the answer."""
    messages = _with_history(cells, _prompt(cells, cells["prompt"]))
    return Chat(messages, context=len(messages))


def read_text(cells: Cells) -> str:
    return as_text(cells["text"])


def alpaca_prompt(instruction: str, context: str) -> str:
    """Returns the prompt in Stanford Alpaca's format (Taori et al. 2023), whose wording must not change."""
    paired = ", paired with an input that provides further context" if context else ""
    opening = f"Below is an instruction that describes a task{paired}."
    sections = {"Instruction": instruction, **({"Input": context} if context else {}), "Response": ""}
    body = "".join(f"\n\n### {name}:\n{text}" for name, text in sections.items())
    return f"{opening} Write a response that appropriately completes the request.{body}"


def read_pair(cells: Cells) -> Pair:
    cells.unread.add("reasoning")
    chosen, rejected = (
        _transcript(cells[side]) or cells.as_messages("assistant", cells[side]) for side in ("chosen", "rejected")
    )
    given = cells.get("prompt")
    tools = None
    if isinstance(given, dict) and "messages" in given:  # OpenAI's form
        tools = None if "tools" in cells.ignored else read_tools(given.get("tools"))
        given = given["messages"]
    if chosen[0]["role"] == "assistant":
        if given is None:
            raise BadRow("the answers have no prompt. Add a 'prompt' column, or map one with columns.prompt")
        prompt = _transcript(given) or _prompt(cells, given)
        chosen, rejected = prompt + chosen, prompt + rejected
    elif isinstance(given, list) and (prompt := cells.as_messages("user", given)) != chosen[: len(prompt)]:
        raise BadRow("'chosen' starts with its own prompt, which differs from the 'prompt' column")
    else:
        cells.unread |= {"context"} if isinstance(given, list) else {"prompt", "context"}
    chosen, rejected = _with_history(cells, chosen), _with_history(cells, rejected)
    shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    if shared is None:
        shared = min(len(chosen), len(rejected)) - 1
    if not all(side[shared]["role"] == "assistant" for side in (chosen, rejected)):
        raise BadRow(f"chosen and rejected must first differ in an answer, but differ in message {shared + 1}")
    return Pair(Chat(chosen, tools, shared), Chat(rejected, tools, shared))


def _transcript(value: Any) -> list[Message] | None:
    """Splits a dialogue that is stored as one string, as in Anthropic's HH-RLHF. Returns None for anything else."""
    if not (isinstance(value, str) and value.startswith("\n\nHuman:")):
        return None
    parts = re.split(r"\n\n(Human|Assistant): ?", value.removesuffix("\n\nAssistant:"))[1:]
    return read_messages([{"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)], "chosen")


def read_token_ids(cells: Cells) -> Pretokenized:
    lists = {name: as_structure(value, name) for name, value in cells.items()}
    ids = lists["input_ids"]
    for name, values in lists.items():
        if not isinstance(values, list) or not set(map(type, values)) <= {int, bool} or len(values) != len(ids):
            raise BadRow(f"'{name}' must be a list of whole numbers, one for each of input_ids")
    labels = lists.get("labels", ids)
    if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
        raise BadRow("each of 'labels' must be -100 or the input id at the same position; do not shift them")
    ones = [1] * len(ids)
    columns = zip(ids, labels, lists.get("trained", ones), lists.get("attention_mask", ones), strict=True)
    kept = [(token, label != -100 and bool(trained)) for token, label, trained, real in columns if real]
    return Pretokenized([token for token, _ in kept], [trained for _, trained in kept])


def read_system_prompt(cells: Cells) -> str:
    value = cells.get("system", "")
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](text|type)["']\s*:""", value):  # blocks, in a CSV cell
        value = as_structure(value, "system")
    if holds_messages(value):
        return "\n\n".join(message["content"] for message in cells.messages(value, "system"))
    return "\n".join(value) if isinstance(value, list) and all(isinstance(x, str) for x in value) else as_text(value)


def read_variables(cells: Cells) -> dict[str, Any] | None:
    """Returns the variables that the row passes to the chat template."""
    given = as_structure(cells.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(given, dict):
        raise BadRow("'chat_template_kwargs' must be an object, such as {\"enable_thinking\": false}")
    for name in ("enable_thinking", "reasoning_effort", "reasoning"):
        if name in cells:
            given = (as_reasoning_switch(cells[name]) or {}) | given
    if not is_blank(cells.get("documents")):
        given = given | {"documents": _documents(cells["documents"])}
    return {name: value for name, value in given.items() if value is not None} or None


def _documents(value: Any) -> list[dict[str, Any]]:
    """Returns a row's documents as the objects that templates expect. A plain string goes under the key `text`."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*\{?|\{)\s*["']""", value):
        value = as_structure(value, "documents")
    documents = value if isinstance(value, list) else [value]
    if not all(isinstance(document, str | dict) for document in documents):
        raise BadRow(f"'documents' must be a list of texts or of objects, not {shown(value)}")
    return [{"text": document} if isinstance(document, str) else document for document in documents]
