"""Refuses a column that carries meaning but is not read, because ignoring it would train the wrong thing.

A column is harmless if no trainer gives its name a meaning, if it is empty, or if it only restates what is trained.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.cells import as_json, as_number, as_reasoning_switch, as_structure, is_blank, shown
from torchtune_neuron.data.shapes.column_names import ignore_override, overrides, plain_name
from torchtune_neuron.data.shapes.examples import Example, Pair, Pretokenized, chats_of
from torchtune_neuron.data.shapes.marks import Refused
from torchtune_neuron.data.shapes.messages import holds_messages, read_messages, split_reasoning

Meaning = Literal[
    "media", "media link", "mask", "packing", "choices", "prompt", "setting", "answer", "reasoning", "class"
]

OPTION_LETTERS = tuple("abcdefghij")

# The column names that TRL, axolotl, LLaMA-Factory, ms-swift, verl, OpenAI and torchtune read, and the usual names of
# reasoning in public datasets. The first match counts.
_NAMES: dict[Meaning, str] = {
    "media": r"(audio|video)s?(_?\d+)?|pixel_values(_videos)?|input_features|multi_modal_(data|inputs)",
    "media link": r"(audio|video)s?_?(url|path|file|filename|name|bytes|base64|data)s?",
    "mask": r"(loss|completion|assistant|assistant_tokens|response|action|label|labels|train|target)_masks?|masks?"
    r"|masked|trained|trainable|label_ids|labels|(sample_|example_|loss_|token_)?weights?|loss_scale|segments"
    r"|train_on_(inputs?|eos|prompt)|roles_to_train|train_details?",
    "packing": r"position_ids|seq_lengths|cu_seqlens",
    "choices": r"(answer_)?(choices|options)|endings|(choice|option)_?[a-e0-5]|op[a-d]",
    "prompt": r"prompt|question|instruction|input|query|context|passage|text|messages|conversations?",
    "setting": r"system(_prompt|_message|_?instruction)?|instructions|history|documents|tools|functions",
    "answer": r"completion|output|response|answer|chosen|rejected(_response|_messages)?|tool_calls|function_call",
    "reasoning": r"(?!(.*_)?(judge|grader|rating|score|eval|evaluation|quality|label)_)"  # these explain a rating
    r"(.*_|complex|long|short)?(reasoning|think(ing)?|thoughts?|cot|chain_?of_?thoughts?|rationales?|scratchpad)"
    r"(_?(content|text|traces?|process|steps|chain|path|trajectory|trajectories))?",
    "class": r"(.*_)?label|(label|class|category|intent|sentiment|team|queue|target)(_text|_name|_id)?|answers|summary",
}
_PATTERNS = {meaning: re.compile(pattern) for meaning, pattern in _NAMES.items()}
_WORD = re.compile(r"\w+")
_END_TOKENS = re.compile(r"<[^<>\s]{1,30}>")
_OPTION_NAME = re.compile(r"(?:(?:choice|option)_?|op)?([a-j0-5])")
_RESTATED_FRACTION = 0.8  # a column restates the row if this fraction of its words occurs there


def meaning_of(name: str) -> Meaning | None:
    plain = plain_name(name)
    return next((meaning for meaning, pattern in _PATTERNS.items() if pattern.fullmatch(plain)), None)


class UnusedColumns:
    """Checks the unused columns of one row against the example that the row was read into."""

    def __init__(
        self, example: Example, values: dict[str, Any], columns: dict[str, str], key: str, mapped: Collection[str]
    ) -> None:
        """`columns` maps roles to column names, `key` is the dataset's key, and the user chose the `mapped` columns."""
        self._example, self._values, self._columns, self._key = example, values, columns, key
        self._mapped, self._chats = mapped, chats_of(example)

    def require_harmless(self, name: str, meaning: Meaning) -> None:
        if not is_blank(value := self._values[name]) and (problem := self._problem(name, value, meaning)):
            raise Refused(
                f"'{name}' {problem}. To ignore the column on purpose, set {ignore_override(self._key, name)}."
            )

    def _problem(self, name: str, value: Any, meaning: Meaning) -> str | None:
        if meaning in ("media", "media link"):
            return (
                None if as_number(value) == 0 else "contains audio, video or processed inputs, which cannot be trained"
            )
        if meaning == "packing":
            problem = "shows that the row packs several sequences. Put each sequence in its own row"
            return problem if _is_packed(name, value) else None
        if meaning == "mask" and plain_name(name) == "labels" and not self._are_token_labels(value):
            meaning = "class"
        if meaning == "mask":
            return None if self._changes_no_loss(name, value) else self._unused_mask()
        if meaning == "reasoning" and not self._is_reasoning(name, value):
            return None
        if not self._chats:
            return self._beside_text(name, value, meaning)
        if meaning == "class" or self._restates(name, value, meaning):
            return None
        if meaning == "reasoning":
            return self._unused_reasoning(name)
        if meaning == "answer":
            return self._unused_answer(name)
        if meaning == "setting":
            return "is not in the row's messages, so the model would not see it. Put it into the messages"
        return f"contains {shown(value)}, which the model would not see. {self._adding_to_the_prompt(name, meaning)}"

    def _adding_to_the_prompt(self, name: str, meaning: Meaning) -> str:
        """Suggests a `format` that includes the column, if a format can express this row.

        The format leaves out columns such as `system` and `reasoning`, which are read beside it.
        """
        used = {role: self._columns[role] for role in ("prompt", "context", "completion") if role in self._columns}
        is_text = not any(holds_messages(self._values[column]) for column in used.values())
        if "prompt" not in used or "chosen" in self._columns or not is_text:
            return "Put it into the prompt's messages"
        if plain_name(name) in OPTION_LETTERS:
            added = _option_lines([column for column in self._values if plain_name(column) in OPTION_LETTERS])
        elif meaning == "choices":
            added = _option_lines([column for column in self._values if meaning_of(column) == "choices"])
        else:
            added = _placeholder(name)
        prompt = [_placeholder(used[role]) for role in ("prompt", "context") if role in used]
        templates = {"prompt": "\\n\\n".join([*prompt, added])}
        if "completion" in used:
            templates["completion"] = _placeholder(used["completion"])
        action = "remove the mapping of the prompt and the answer, and set" if self._is_text_mapped else "set"
        return f"To add it to the prompt, {action} {overrides(f'{self._key}.format', **templates)}"

    @property
    def _is_text_mapped(self) -> bool:
        return any(self._columns.get(role) in self._mapped for role in ("prompt", "context", "completion"))

    def _is_reasoning(self, name: str, value: Any) -> bool:
        """False for a value such as "off", for a count, and for a pair's `rationale`, which explains the preference."""
        if isinstance(self._example, Pair) and "rationale" in plain_name(name):
            return False
        return as_reasoning_switch(value) is None and as_number(value) is None

    def _unused_reasoning(self, name: str) -> str:
        problem, last = "contains reasoning that would not be trained", self._chats[0].messages[-1:]
        ends_in_answer = bool(last) and last[0]["role"] == "assistant"
        if isinstance(self._example, Pair) or not ends_in_answer:
            return f"{problem}. Put it into the assistant's message, as 'reasoning_content'"
        if "messages" in self._columns and split_reasoning(last[0])[0]:
            return f"{problem}, because the last message has other reasoning of its own"
        return f"{problem}. To train it, set {overrides(f'{self._key}.columns', reasoning=name)}"

    def _are_token_labels(self, value: Any) -> bool:
        if isinstance(self._example, str):
            return "-100" in str(value)
        return isinstance(labels := _parsed(value), list) and all(isinstance(label, int) for label in labels)

    def _changes_no_loss(self, name: str, value: Any) -> bool:
        value, plain = _parsed(value), plain_name(name)
        numbers = [as_number(item) for item in (value if isinstance(value, list) else [value])]
        if plain in ("mask", "masks", "masked") or plain.startswith("train_on"):  # true changes what is trained
            return not isinstance(value, list) and numbers == [float(plain == "train_on_eos")]
        if isinstance(self._example, Pretokenized) and len(numbers) == len(self._example.trained):
            return all(number == 1 for number, on in zip(numbers, self._example.trained, strict=True) if on)
        return not (self._chats and isinstance(value, list)) and all(number == 1 for number in numbers)

    def _unused_mask(self) -> str:
        if isinstance(self._example, Pretokenized):
            return "marks which tokens are trained, but would not be read. Merge it into 'labels', with -100 elsewhere"
        return (
            "marks which tokens are trained, but would not be read. Give each message a 'weight', or give the row as "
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
                return f"{problem}, which is the last message of '{self._columns['messages']}'"
            problem, roles = "contains an answer that the messages lack", {"prompt": self._columns["messages"]} | roles
        return f"{problem}. To train it, set {overrides(f'{self._key}.columns', **roles)}"

    def _beside_text(self, name: str, value: Any, meaning: Meaning) -> str | None:
        if not isinstance(self._example, str):
            return "would not be trained. A row of token ids is trained to predict its own tokens"
        if meaning in ("class", "answer"):
            ending = _END_TOKENS.sub("", self._example).rstrip(" .\n")
            if meaning == "answer" and all(ending.endswith(text.rstrip(" .\n")) for text in _texts(value)):
                return None
            mapping = overrides(f"{self._key}.columns", prompt=self._columns["text"], completion=name)
            problem = "is not trained, because the row is plain text"
            return problem if "rejected" in name.lower() else f"{problem}. To train it as the answer, add: {mapping}"
        if all(map(self._is_in_example, _texts(value))):
            return None
        return "is not trained, because the row is plain text. Say which columns are the prompt and the completion"

    def _restates(self, name: str, value: Any, meaning: Meaning) -> bool:
        plain = plain_name(name)
        texts = list(_texts(value))
        if meaning == "answer":
            answers = [message for message in self._messages if message["role"] == "assistant"]
            trained = "\n".join(text for answer in answers for text in _leaves(answer))
            if plain == "answer" and 4 * sum(map(len, texts)) <= len(trained):
                return True  # the final result of a worked solution, which datasets keep for checking
            return all(_is_within(text, trained) for text in texts)
        if all(map(self._is_in_example, texts)):
            return True
        if plain not in ("text", "prompt"):
            return False
        # The column may be the whole row in some prompt format, or the prompt before its spelling was corrected.
        question = next((message["content"] for message in self._messages if message["role"] == "user"), "")
        opening = question.strip().partition("\n\n")[0]
        text = "\n".join(texts)
        return (bool(opening) and _is_within(opening, text)) or _shares_words(text, self._whole_text)

    @cached_property
    def _messages(self) -> list[dict[str, Any]]:
        return [message for chat in self._chats for message in chat.messages]

    @cached_property
    def _whole_text(self) -> str:
        if isinstance(self._example, str):
            return self._example
        return "\n".join(_leaves([self._messages, self._chats[0].tools]))

    def _is_in_example(self, text: str) -> bool:
        return _is_within(text, self._whole_text)


def _placeholder(column: str) -> str:
    return f"{{{column}}}"


def _option_lines(columns: list[str]) -> str:
    """Returns a format with one option per line. A column such as `B` or `option_b` keeps its letter."""
    lines = []
    for column in columns:
        option = _OPTION_NAME.fullmatch(plain_name(column))
        lines.append(f"{option[1].upper()}. {_placeholder(column)}" if option else _placeholder(column))
    return "\\n".join(lines)


def _is_within(text: str, whole: str) -> bool:
    """Whether `text` occurs in `whole`, ignoring letter case, punctuation and spaces."""
    text = text.strip()
    # A short ASCII text could match inside a longer word, so it is compared word by word below.
    if text in whole and (len(text) > 20 or not text.isascii() or not _WORD.search(text)):
        return True
    words, known = (" ".join(_WORD.findall(part.casefold())) for part in (text, whole))
    return bool(words) and f" {words} " in f" {known} "


def _shares_words(text: str, whole: str) -> bool:
    words, known = _WORD.findall(text.casefold()), set(_WORD.findall(whole.casefold()))
    return bool(words) and sum(word in known for word in words) >= _RESTATED_FRACTION * len(words)


def _is_packed(name: str, value: Any) -> bool:
    if not isinstance(numbers := _parsed(value), list):
        return False
    if plain_name(name) == "position_ids":
        return numbers.count(2) > 1  # padding repeats 0 or 1
    return sum(map(bool, numbers)) > 1


def _parsed(value: Any) -> Any:
    """Parses a list or object that is stored as text. Any other cell is returned unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRow):
            return as_structure(value, "")
    return value


def _texts(value: Any) -> Iterator[str]:
    """Yields the pieces of text in a cell, without structure such as keys and roles."""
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
