"""The rewards that `grpo.rewards` knows by name. Each gives 1 or 0, or None for a row that has no answer.

All but `regex` judge a completion's answer, and not its thought. They take a `Reply`, text or messages.
"""

import json
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from torchtune_neuron.config.schema import as_list
from torchtune_neuron.tokenizers.literals import value_or_text
from torchtune_neuron.tokenizers.replies import Reply, ReplyReader, as_values
from torchtune_neuron.training.rl.numbers import last_number_in

_ANY_TEMPLATE = ReplyReader()


def exact_match(completions: list[Any], answer: list[Any], reader: ReplyReader = _ANY_TEMPLATE) -> list[float | None]:
    """Whether a completion's answer is the row's: the same text, or the same number, list or object."""
    pairs = zip(map(_reply, completions), map(_unwrapped, answer), strict=True)
    return [None if right is None else float(_is_exact(reply, right, reader)) for reply, right in pairs]


def last_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Whether the last number of a completion's answer is that of the row's, or of any in a list."""
    pairs = zip(map(_reply, completions), map(_right_numbers, answer), strict=True)
    return [float(last_number_in(reply.answer or "") in right) if right else None for reply, right in pairs]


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
    if any(_is_exact(reply, each, reader) for each in _alternatives(right)):
        return True
    found, wanted = (as_values(json.dumps([each], default=str)) for each in (value_or_text(reply.answer), right))
    return not reply.calls and right is not None and found == wanted


def _alternatives(answer: Any) -> list[Any]:
    """The answers that a list or an object accepts besides itself. A list of several numbers is one answer."""
    if isinstance(answer, dict) and {"text", "answer_start"} <= answer.keys():  # as in SQuAD
        parts = as_list(answer["text"])
    elif isinstance(answer, dict) and {"value", "aliases"} <= answer.keys():  # as in TriviaQA
        parts = [answer["value"], *as_list(answer["aliases"])]
    elif isinstance(answer, list) and (len(answer) == 1 or all(map(_is_an_alternative, answer))):
        parts = answer
    else:
        return []
    return [each for each in map(_unwrapped, parts) if each is not None]


def _is_an_alternative(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and bool(_alternatives(value)))


def _right_numbers(answer: Any) -> set[Fraction]:
    """The numbers that a row accepts. An object of an unknown shape does not tell which of its numbers it means."""
    answer = _unwrapped(answer)
    if isinstance(answer, str) and isinstance(value := value_or_text(answer), list | dict):  # as a CSV cell holds them
        answer = value
    if isinstance(answer, list | dict):
        parts = answer if isinstance(answer, list) else _alternatives(answer)
        return {number for each in parts for number in _right_numbers(each)}
    if answer is None or isinstance(answer, bool):
        return set()
    number = last_number_in(_reply(answer).answer or "")
    return set() if number is None else {number}


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # int refuses NaN, as JSON does
    except (ValueError, RecursionError):
        return False
