"""Scores for tool calls: the right tool, the right arguments, and calls where none was due."""

import json
from collections.abc import Sequence

from torchtune_neuron.evaluation.measures import Measures
from torchtune_neuron.evaluation.turns import Turn
from torchtune_neuron.generation.thinking import Answered
from torchtune_neuron.tokenizers.replies import Reply, as_values

CALL_MEASURES = ("right_tool", "right_arguments", "needless_call")


def judge_calls(answered: Answered) -> dict[str, bool]:
    """Returns the outcomes that apply to a turn. The order of its calls, and any text beside them, do not count."""
    expected, generated = answered.expected, answered.generated
    if not expected.calls:
        return {"needless_call": bool(generated.calls) or answered.has_broken_call}
    is_whole = not answered.has_broken_call
    return {
        "right_tool": is_whole and _names(generated) == _names(expected),
        "right_arguments": is_whole and _calls(generated) == _calls(expected),
    }


def call_measures(turns: Sequence[Turn]) -> Measures:
    measures, judged = Measures(), [(turn.sample, judge_calls(turn.answered)) for turn in turns]
    for name in CALL_MEASURES:
        samples = [sample for sample, outcomes in judged if name in outcomes]
        measures.add_share(name, [outcomes[name] for _, outcomes in judged if name in outcomes], samples)
    return measures


def _names(reply: Reply) -> list[str]:
    return sorted(call.name for call in reply.calls)


def _calls(reply: Reply) -> list[list[str]]:
    return sorted(as_values(json.dumps(call)) for call in reply.calls)
