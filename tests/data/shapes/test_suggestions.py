"""A mapping is suggested only where it is likely right."""

import pytest

from tests.support.tiny import chat
from torchtune_neuron.data.shapes.suggestions import suggest_mapping

PROSE = "A fig is a sweet fruit"


@pytest.mark.parametrize(
    ("row", "mapping"),
    [
        ({"id": 1, "query": "Q", "reply": "A", "category": "x"}, "prompt=query completion=reply"),
        ({"TicketID": "a1", "frage": "Q", "antwort": "A"}, "prompt=frage completion=antwort"),
        ({"source_text": "Q", "target_text": "A"}, "prompt=source_text completion=target_text"),
        ({"prompt": "Q", "chosen": "A"}, "prompt=prompt completion=chosen"),
        ({"query": "Q", "good_answer": "A", "bad_answer": "B"}, "prompt=query chosen=good_answer rejected=bad_answer"),
        ({"winner": chat("Q", "A"), "loser": chat("Q", "B")}, "chosen=winner rejected=loser"),
        ({"dialog": chat("Q", "A"), "category": "x"}, "messages=dialog"),
        ({"dialog": chat("Q"), "reply": "A"}, "prompt=dialog completion=reply"),
        ({"id": 1, "title": "Figs", "content": PROSE}, "text=content"),
        ({"prompt": "Q", "rejected": "B"}, None),
        ({"rejected": chat("Q", "B")}, None),
        ({"query": "Q", "positive": "A", "negative": "B"}, None),
        ({"anchor": "Q", "positive": "A"}, None),
        ({"question": "Q", "wrong_answer": "B"}, None),
        ({"id": "a1", "response": "A"}, None),
        ({"uuid": "a1", "question": "Q"}, None),
        ({"question": "Q", "response_a": "A", "response_b": "B"}, None),
        ({"question": "Q", "response_time": 3}, None),
        ({"sentence1": PROSE, "sentence2": PROSE, "label": 1}, None),
        ({"premise": PROSE, "hypothesis": PROSE, "label": 1}, None),
        ({"passage": PROSE, "query": "Q", "reply": "A"}, None),
        ({"height": 3, "width": 4}, None),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_a_mapping_is_suggested_only_for_clear_column_names(row, mapping):
    suggested = suggest_mapping(row, "dataset")
    assert (suggested and suggested.replace("dataset.columns.", "")) == mapping


def test_where_only_prompts_are_read_no_answer_is_needed():
    assert suggest_mapping({"id": 1, "query": "Q"}, "dataset", only_prompts=True) == "dataset.columns.prompt=query"
