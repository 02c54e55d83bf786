"""The rewards that `grpo.rewards` accepts by name. Each returns 1 or 0, or None for a row that has no answer.

All but `regex` judge only a completion's answer, not its reasoning. A completion may be a `Reply`, text or messages.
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
    """Rewards an answer that equals the row's `answer`: the same text, or the same number, list or object."""
    pairs = zip(map(_reply, completions), map(_unwrapped, answer), strict=True)
    return [None if expected is None else float(_is_exact(reply, expected, reader)) for reply, expected in pairs]


def last_number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Rewards an answer whose last number equals the row's `answer`, or any number in a list of answers."""
    pairs = zip(map(_reply, completions), map(_accepted_numbers, answer), strict=True)
    return [float(last_number_in(reply.answer or "") in expected) if expected else None for reply, expected in pairs]


def valid_json(completions: list[Any]) -> list[float]:
    """Rewards an answer that is one JSON object or array."""
    return [float(_is_json(_reply(completion).answer or "")) for completion in completions]


def regex(pattern: str) -> Callable[..., list[float]]:
    """Returns a reward for completions that contain a match of `pattern`. A dot also matches line breaks."""
    compiled = re.compile(pattern, re.DOTALL)

    def regex(completions: list[Any]) -> list[float]:
        return [float(bool(compiled.search(text_of(completion)))) for completion in completions]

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
    """Extracts a row's answer from a chat or from `{"ground_truth": ...}`. Returns None if the answer is empty."""
    value = value_or_text(answer) if isinstance(answer, str) else answer
    if isinstance(value, dict) and "ground_truth" in value:
        return _unwrapped(value["ground_truth"])
    if _is_chat(answer):
        return _unwrapped(text_of(answer))
    if isinstance(answer, list | dict):
        parts = answer.values() if isinstance(answer, dict) else answer
        return answer if any(_unwrapped(part) is not None for part in parts) else None
    is_empty = not answer.strip() if isinstance(answer, str) else isinstance(answer, float) and math.isnan(answer)
    return None if is_empty else answer


def _is_exact(reply: Reply, answer: Any, reader: ReplyReader) -> bool:
    if reply.answer is None:
        return False
    if isinstance(answer, str):
        expected = reader.read(answer)
        if reply.matches(expected):
            return True
        if expected.calls or not expected.answer:
            return False
        answer = value_or_text(expected.answer)
    if any(_is_exact(reply, option, reader) for option in _alternatives(answer)):
        return True
    found, wanted = (as_values(json.dumps([value], default=str)) for value in (value_or_text(reply.answer), answer))
    return not reply.calls and answer is not None and found == wanted


def _alternatives(answer: Any) -> list[Any]:
    """Returns the other answers that a list or an object accepts. A list of several numbers is a single answer."""
    if isinstance(answer, dict) and {"text", "answer_start"} <= answer.keys():  # as in SQuAD
        parts = as_list(answer["text"])
    elif isinstance(answer, dict) and {"value", "aliases"} <= answer.keys():  # as in TriviaQA
        parts = [answer["value"], *as_list(answer["aliases"])]
    elif isinstance(answer, list) and (len(answer) == 1 or all(map(_is_an_alternative, answer))):
        parts = answer
    else:
        return []
    return [part for part in map(_unwrapped, parts) if part is not None]


def _is_an_alternative(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and bool(_alternatives(value)))


def _accepted_numbers(answer: Any) -> set[Fraction]:
    """Returns the numbers that a row accepts. An unknown kind of object has none, since any field could be meant."""
    answer = _unwrapped(answer)
    if isinstance(answer, str) and isinstance(value := value_or_text(answer), list | dict):  # as in a CSV cell
        answer = value
    if isinstance(answer, list | dict):
        parts = answer if isinstance(answer, list) else _alternatives(answer)
        return {number for part in parts for number in _accepted_numbers(part)}
    if answer is None or isinstance(answer, bool):
        return set()
    number = last_number_in(_reply(answer).answer or "")
    return set() if number is None else {number}


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # `int` rejects NaN, as JSON does
    except (ValueError, RecursionError):
        return False
