"""Refuses a column that carries meaning and that the row's shape has no use for.

A column is harmless if no trainer gives its name a meaning, if it is empty, or if it only restates what is trained.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.cells import as_json, as_reasoning_switch, as_structure, is_blank, shown
from torchtune_neuron.data.shapes.column_names import ignoring, overrides, plain_name
from torchtune_neuron.data.shapes.examples import Chat, Example, Pair, Pretokenized
from torchtune_neuron.data.shapes.marks import Refused, as_number
from torchtune_neuron.data.shapes.messages import holds_messages, read_messages

Meaning = Literal[
    "media", "media link", "mask", "packing", "choices", "prompt", "setting", "answer", "reasoning", "class"
]

# By the names that TRL, axolotl, LLaMA-Factory, ms-swift, verl, OpenAI and torchtune read. The first match counts.
_NAMES: dict[Meaning, str] = {
    "media": r"(image|img|audio|video)s?(_?\d+)?|pixel_values(_videos)?|input_features|multi_modal_(data|inputs)",
    "media link": r"(image|img|audio|video)s?_?(url|path|file|filename|name|bytes|base64|data)s?",
    "mask": r"(loss|completion|assistant|assistant_tokens|response|action|label|labels|train|target)_masks?|masks?"
    r"|masked|trained|trainable|label_ids|labels|(sample_|example_|loss_|token_)?weights?|loss_scale|segments"
    r"|train_on_(inputs?|eos|prompt)|roles_to_train|train_details?",
    "packing": r"position_ids|seq_lengths|cu_seqlens",
    "choices": r"(answer_)?(choices|options)|endings|(choice|option)_?[a-e0-5]|op[a-d]",
    "prompt": r"prompt|question|instruction|input|query|context|passage|text|messages|conversations?",
    "setting": r"system(_prompt|_message|_?instruction)?|instructions|history|documents|tools|functions",
    "answer": r"completion|output|response|answer|chosen|rejected(_response|_messages)?|tool_calls|function_call",
    "reasoning": r"reasoning(_content)?|thinking",
    "class": r"(.*_)?label|(label|class|category|intent|sentiment|team|queue|target)(_text|_name|_id)?|answers|summary",
}
_PATTERNS = {meaning: re.compile(pattern) for meaning, pattern in _NAMES.items()}
_WORD = re.compile(r"\w+")
_END_TOKENS = re.compile(r"<[^<>\s]{1,30}>")
_RESTATED_SHARE = 0.8  # of a column's words


def meaning_of(name: str) -> Meaning | None:
    plain = plain_name(name)
    return next((meaning for meaning, pattern in _PATTERNS.items() if pattern.fullmatch(plain)), None)


class UnusedColumns:
    """Judges the columns of one row by what the row was read as."""

    def __init__(self, example: Example, values: dict[str, Any], columns: dict[str, str], key: str) -> None:
        """`columns` names the row's own column for each role, and `key` is its dataset's."""
        self._example, self._values, self._columns, self._key = example, values, columns, key
        self._chats = list(example) if isinstance(example, Pair) else [example] if isinstance(example, Chat) else []

    def require_harmless(self, name: str, meaning: Meaning) -> None:
        if not is_blank(value := self._values[name]) and (problem := self._problem(name, value, meaning)):
            raise Refused(f"'{name}' {problem}. To ignore the column on purpose, set {ignoring(self._key, name)}.")

    def _problem(self, name: str, value: Any, meaning: Meaning) -> str | None:
        if meaning in ("media", "media link"):
            return None if as_number(value) == 0 else "holds an image, audio or video, and the model takes only text"
        if meaning == "packing":
            return "says that the row packs several sequences. Give each a row" if _is_packed(name, value) else None
        if meaning == "mask" and plain_name(name) == "labels" and not self._are_token_labels(value):
            meaning = "class"
        if meaning == "mask":
            return None if self._changes_no_loss(name, value) else self._unused_mask()
        if not self._chats:
            return self._beside_text(name, value, meaning)
        if meaning == "class" or self._restates(name, value, meaning):
            return None
        if meaning == "reasoning":
            return "would not be trained. Put it into the assistant's message, as its 'reasoning_content'"
        if meaning == "answer":
            return self._unused_answer(name)
        if meaning == "setting":
            return "differs from what the row's messages hold, and would not be read. Put it among them"
        return f"holds {shown(value)}, which the model would not see. {self._adding_to_the_prompt(name, meaning)}"

    def _adding_to_the_prompt(self, name: str, meaning: Meaning) -> str:
        """Offers a format, where one can say all that the row's columns do."""
        used = {role: column for role, column in self._columns.items() if role not in ("label", "weight")}
        is_text = not any(holds_messages(self._values[column]) for column in used.values())
        if "prompt" not in used or used.keys() - {"prompt", "context", "completion", "system"} or not is_text:
            return "Put it into the prompt's messages"
        added = [each for each in self._values if each == name or meaning == meaning_of(each) == "choices"]
        if len(name.strip()) == 1:
            added = [each for each in self._values if plain_name(each) in tuple("abcde")]
        asked = [used[role] for role in ("prompt", "context") if role in used] + added
        roles = {"prompt": "\\n\\n".join(f"{{{column}}}" for column in asked)}
        roles |= {role: f"{{{used[role]}}}" for role in ("completion", "system") if role in used}
        return f"To add it to the prompt, set {overrides(f'{self._key}.format', **roles)}"

    def _are_token_labels(self, value: Any) -> bool:
        if isinstance(self._example, str):
            return "-100" in str(value)
        return isinstance(labels := _parsed(value), list) and all(isinstance(each, int) for each in labels)

    def _changes_no_loss(self, name: str, value: Any) -> bool:
        value, plain = _parsed(value), plain_name(name)
        numbers = [as_number(each) for each in (value if isinstance(value, list) else [value])]
        if plain in ("mask", "masks", "masked") or plain.startswith("train_on"):  # true changes what is trained
            return not isinstance(value, list) and numbers == [float(plain == "train_on_eos")]
        if isinstance(self._example, Pretokenized) and len(numbers) == len(self._example.trained):
            return all(number == 1 for number, on in zip(numbers, self._example.trained, strict=True) if on)
        return not (self._chats and isinstance(value, list)) and all(number == 1 for number in numbers)

    def _unused_mask(self) -> str:
        if isinstance(self._example, Pretokenized):
            return "says what is trained, and would not be read. Fold it into 'labels', as -100"
        return (
            "says what is trained, and would not be read. Give a chat's turns a 'weight' each, or give the row as "
            "'input_ids' with 'labels'"
        )

    def _unused_answer(self, name: str) -> str:
        problem, last = "differs from the answer that is trained", self._chats[0].messages[-1:]
        if plain_name(name).startswith(("chosen", "rejected")):
            return "is one side of a preference pair, whose columns must be 'chosen' and 'rejected'"
        if plain_name(name) not in ("completion", "output", "response", "answer") or "chosen" in self._columns:
            return "is not part of the answer that is trained. Put it into the assistant's message"
        roles = {"completion": name}
        if "messages" in self._columns:
            if last and last[0]["role"] == "assistant":
                return f"{problem}, which is the last of '{self._columns['messages']}'"
            problem, roles = "holds an answer that the messages lack", {"prompt": self._columns["messages"]} | roles
        return f"{problem}. To train it, set {overrides(f'{self._key}.columns', **roles)}"

    def _beside_text(self, name: str, value: Any, meaning: Meaning) -> str | None:
        if not isinstance(self._example, str):
            return "would not be trained. A row of token ids is trained to predict its own tokens"
        if meaning in ("class", "answer"):
            ending = _END_TOKENS.sub("", self._example).rstrip(" .\n")
            if meaning == "answer" and all(ending.endswith(each.rstrip(" .\n")) for each in _texts(value)):
                return None
            mapping = overrides(f"{self._key}.columns", prompt=self._columns["text"], completion=name)
            problem = "is not trained, as the row is plain text"
            return problem if "rejected" in name.lower() else f"{problem}. To train it as the answer, add: {mapping}"
        if all(map(self._holds, _texts(value))):
            return None
        return "is not trained, as the row is plain text. Say which columns are the prompt and the completion"

    def _restates(self, name: str, value: Any, meaning: Meaning) -> bool:
        plain = plain_name(name)
        if meaning == "reasoning" and as_reasoning_switch(value) is not None:
            return True
        texts = list(_texts(value))
        if meaning == "answer":
            answers = [each for each in self._messages if each["role"] == "assistant"]
            said = "\n".join(text for each in answers for text in _leaves(each))
            if plain == "answer" and 4 * sum(map(len, texts)) <= len(said):
                return True  # the final result of a worked answer, kept for checking it
            return all(_is_within(text, said) for text in texts)
        if all(map(self._holds, texts)):
            return True
        if plain not in ("text", "prompt"):
            return False
        # It may be the row in some prompt format, or the prompt as it was before its spelling was corrected.
        asked = [each["content"].strip().partition("\n\n")[0] for each in self._messages if each["role"] == "user"]
        text = "\n".join(texts)
        return any(each and _is_within(each, text) for each in asked[:1]) or _shares_words(text, self._whole_text)

    @cached_property
    def _messages(self) -> list[dict[str, Any]]:
        return [message for chat in self._chats for message in chat.messages]

    @cached_property
    def _whole_text(self) -> str:
        if isinstance(self._example, str):
            return self._example
        return "\n".join(_leaves([self._messages, self._chats[0].tools]))

    def _holds(self, text: str) -> bool:
        return _is_within(text, self._whole_text)


def _is_within(text: str, whole: str) -> bool:
    """Whether a text is part of another, but for letter case, punctuation and spaces."""
    text = text.strip()
    if text in whole and (len(text) > 20 or not text.isascii() or not _WORD.search(text)):  # and so no part of a word
        return True
    words, known = (" ".join(_WORD.findall(each.casefold())) for each in (text, whole))
    return bool(words) and f" {words} " in f" {known} "


def _shares_words(text: str, whole: str) -> bool:
    words, known = _WORD.findall(text.casefold()), set(_WORD.findall(whole.casefold()))
    return bool(words) and sum(word in known for word in words) >= _RESTATED_SHARE * len(words)


def _is_packed(name: str, value: Any) -> bool:
    if not isinstance(numbers := _parsed(value), list):
        return False
    if plain_name(name) == "position_ids":
        return numbers.count(2) > 1  # padding repeats 0 or 1
    return sum(map(bool, numbers)) > 1


def _parsed(value: Any) -> Any:
    """The list or object that a cell holds as text, or else the cell."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            return as_structure(value, "")
    return value


def _texts(value: Any) -> Iterator[str]:
    """The pieces of text in a cell, without the keys and roles that only give it a structure."""
    value = _parsed(value)
    if isinstance(value, list) and holds_messages(value):
        with suppress(BadRow):
            value = read_messages(value, "")
    yield from _leaves(value)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "type", "weight")]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif value is not None:
        yield value if isinstance(value, str) else as_json(value)
