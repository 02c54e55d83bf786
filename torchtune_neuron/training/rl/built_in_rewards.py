"""The rewards that `grpo.rewards` knows by name. Each gives 1 or 0, or None for a row that has no answer.

All but `regex` judge a completion's answer, and not its thought. They take a `Reply`, text or messages.
"""

import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from torchtune_neuron.tokenizers.literals import value_or_text
from torchtune_neuron.tokenizers.replies import Reply, ReplyReader, as_values

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?")
_ANY_TEMPLATE = ReplyReader()


def exact_match(completions: list[Any], answer: list[Any], reader: ReplyReader = _ANY_TEMPLATE) -> list[float | None]:
    """Whether a completion's answer is the row's: the same text, or the same number, list or object."""
    pairs = zip(map(_reply, completions), map(_unwrapped, answer), strict=True)
    return [None if right is None else float(_is_exact(reply, right, reader)) for reply, right in pairs]


def last_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Whether the last number of a completion's answer is that of the row's, or of any in a list."""
    pairs = zip(map(_reply, completions), map(_right_numbers, answer), strict=True)
    return [float(_last_number(reply.answer or "") in right) if right else None for reply, right in pairs]


def valid_json(completions: list[Any]) -> list[float]:
    """Whether a completion's answer is one JSON object or array."""
    return [float(_is_json(_reply(each).answer or "")) for each in completions]


def regex(pattern: str) -> Callable[..., list[float]]:
    """Makes a reward for completions in which a pattern is found. Its dot also matches line breaks."""
    compiled = re.compile(pattern, re.DOTALL)

    def regex(completions: list[Any]) -> list[float]:
        return [float(bool(compiled.search(text_of(each)))) for each in completions]

    return regex


def text_of(value: Any) -> str:
    return str((value[-1]["content"] or "") if _is_chat(value) else value)


def _is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[-1], dict)
        and {"role", "content"} <= value[-1].keys()
    )


def _reply(completion: Any) -> Reply:
    return completion if isinstance(completion, Reply) else _ANY_TEMPLATE.read(text_of(completion))


def _unwrapped(answer: Any) -> Any:
    """A row's answer, out of a chat or of `{"ground_truth": ...}`. None if it is empty."""
    value = value_or_text(answer) if isinstance(answer, str) else answer
    if isinstance(value, dict) and "ground_truth" in value:
        return _unwrapped(value["ground_truth"])
    if _is_chat(answer):
        return _unwrapped(text_of(answer))
    if isinstance(answer, list | dict):
        parts = answer.values() if isinstance(answer, dict) else answer
        return answer if any(_unwrapped(each) is not None for each in parts) else None
    is_empty = not answer.strip() if isinstance(answer, str) else isinstance(answer, float) and math.isnan(answer)
    return None if is_empty else answer


def _is_exact(reply: Reply, right: Any, reader: ReplyReader) -> bool:
    if reply.answer is None:
        return False
    if isinstance(right, str):
        expected = reader.read(right)
        if reply.matches(expected):
            return True
        if expected.calls or not expected.answer:
            return False
        right = value_or_text(expected.answer)
    # A list of texts names the answers that are accepted. One of several numbers is itself the answer.
    elif isinstance(right, list) and (len(right) == 1 or all(isinstance(each, str) for each in right)):
        accepted = (each for each in map(_unwrapped, right) if each is not None)
        if any(_is_exact(reply, each, reader) for each in accepted):
            return True
    found, wanted = (as_values(json.dumps([each], default=str)) for each in (value_or_text(reply.answer), right))
    return not reply.calls and right is not None and found == wanted


def _right_numbers(answer: Any) -> set[Decimal]:
    """The numbers that a row accepts. An object, other than `{"ground_truth": ...}`, does not tell which it means."""
    answer = _unwrapped(answer)
    if isinstance(answer, list):
        return {number for each in answer for number in _right_numbers(each)}
    if answer is None or isinstance(answer, dict | bool):
        return set()
    text = _reply(answer).answer or ""
    number = Decimal(text) if type(value_or_text(text)) in (int, float) else _last_number(text)
    return set() if number is None else {number}


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # int refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return False
