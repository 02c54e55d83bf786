"""Scores for answers that are JSON objects: whether the response is valid JSON, and each field's accuracy."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchtune_neuron.evaluation.intervals import share
from torchtune_neuron.evaluation.measures import Measures
from torchtune_neuron.evaluation.turns import Turn
from torchtune_neuron.generation.thinking import Answered
from torchtune_neuron.tokenizers.replies import as_values

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class JudgedObject(NamedTuple):
    is_valid: bool
    fields: dict[str, bool]  # whether the response has each of the expected values

    def record(self) -> dict[str, Any]:
        return {"valid_json": self.is_valid, "wrong_fields": [name for name, right in self.fields.items() if not right]}


def judge_object(answered: Answered) -> JudgedObject | None:
    """Returns None unless the expected answer is a JSON object. A response may have a code fence only if that has."""
    expected, generated = answered.expected.answer or "", answered.generated.answer or ""
    if _FENCED.fullmatch(expected):
        expected, generated = map(_without_fence, (expected, generated))
    if answered.expected.calls or not isinstance(wanted := _parsed(expected), dict):
        return None
    found = _parsed(generated)
    return JudgedObject(isinstance(found, dict | list), dict(_compared(wanted, found)))


def field_measures(turns: Sequence[Turn]) -> Measures:
    """A field's accuracy is over the turns whose expected answer has that field."""
    measures = Measures()
    judged = [(turn.sample, found) for turn in turns if (found := judge_object(turn.answered))]
    if not judged:
        return measures
    measures.add_share("valid_json", [found.is_valid for _, found in judged], [sample for sample, _ in judged])
    outcomes, samples, accuracies = defaultdict(list), defaultdict(list), {}
    for sample, found in judged:
        for name, is_right in found.fields.items():
            outcomes[name].append(is_right)
            samples[name].append(sample)
    for name in outcomes:
        accuracies[name], measures.intervals[f"fields.{name}"] = share(outcomes[name], samples[name])
    measures.add("fields", accuracies)
    return measures


def _without_fence(text: str) -> str:
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # `int` rejects NaN, as JSON does
    except (ValueError, RecursionError):
        return None


def _compared(wanted: dict[str, Any], found: Any, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Yields each field's dotted name, and whether it is right. A list is one value, and null differs from absent."""
    given = found if isinstance(found, dict) else {}
    for name, value in wanted.items():
        if isinstance(value, dict) and value:
            yield from _compared(value, given.get(name), f"{prefix}{name}.")
        else:
            yield (
                prefix + name,
                name in given and as_values(json.dumps([given[name]])) == as_values(json.dumps([value])),
            )
