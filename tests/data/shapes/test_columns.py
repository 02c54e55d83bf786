"""A column that carries meaning is honoured or refused, and one that does not is ignored."""

import re
import shlex

import pandas
import pytest

from tests.support import tiny
from tests.support.sequences import prepared
from tests.support.tiny import chat
from torchtune_neuron import UserError
from torchtune_neuron.config.row_kinds import ROW_KINDS
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.shapes.marks import Refused
from torchtune_neuron.data.shapes.shape_reader import ShapeReader

CHAT = {"messages": chat("Q", "A")}
EXCHANGE = {"prompt": "Q", "completion": "A"}
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
TEXT = {"text": "The fig is ripe"}
IDS = {"input_ids": [9, 8, 7, 6]}
FORMAT = {"prompt": "{prompt}", "completion": "{completion}"}
PLAIN = "user Q. assistant [[A.]]"


def read(row, key="dataset", kind="chats or pairs", **options):
    return ShapeReader(DatasetSection(source="rows", **options), kind=ROW_KINDS[kind], key=key).read(row)[0]


def ids(value):
    return "+".join(value) if isinstance(value, dict) else None


@pytest.mark.parametrize(
    ("row", "extra"),
    [
        *((row, {"images": ["fig.png"]}) for row in (CHAT, EXCHANGE, PAIR, TEXT, IDS)),
        (CHAT, {"Image": {"bytes": b"\x89PNG", "path": None}}),
        (CHAT, {"audios": ["fig.wav"]}),
        (EXCHANGE, {"Video path": "fig.mp4"}),
        (CHAT, {"loss_mask": [0, 1]}),
        (CHAT, {"labels": [-100, 7]}),
        (EXCHANGE, {"label_ids": "[-100, 7]"}),
        (EXCHANGE, {"train_on_input": True}),
        (TEXT, {"loss_mask": [0, 0, 1, 1]}),
        (IDS | {"completion_mask": [0, 1, 1, 1]}, {"loss_mask": [0, 0, 1, 1]}),
        (IDS, {"position_ids": [0, 1, 2, 0, 1, 2]}),
        (IDS, {"label": 3}),
        ({"question": "Which is sweet?", "answer": "B"}, {"choices": ["leek", "fig"]}),
        (CHAT, {"options": {"text": ["leek", "fig"]}}),
        (CHAT, {"completion": "B"}),
        ({"messages": chat("Q")}, {"answer": "B"}),
        (CHAT, {"rejected_response": "B"}),
        (CHAT, {"reasoning": "Figs are sweet"}),
        (CHAT, {"history": [["R", "B"]]}),
        (CHAT, {"context": "Figs are sweet"}),
        ({"messages": chat("Q", "A", system="S")}, {"system": "Be brief"}),
        (EXCHANGE, {"response": "B"}),
        (EXCHANGE, {"tool_calls": [{"name": "tide", "arguments": {}}]}),
        ({"instruction": "Be brief.", "output": "A"}, {"question": "Which is sweet?"}),
        ({"instruction": "Shorten it.", "output": "A"}, {"text": "A fig is a sweet fruit."}),
        ({"chosen": chat("Q", "A"), "rejected": chat("Q", "B")}, {"prompt": "Which is sweet?"}),
        *((TEXT, {name: value}) for name, value in [("label", 0), ("labels", [2]), ("answer", "fig"), ("prompt", "Q")]),
        (TEXT, {"system": "Be brief"}),
        (CHAT, {"weight": "heavy"}),
        (CHAT, {"weight": 12}),
        (CHAT, {"sample_weight": -1}),
        (PAIR, {"weight": 0.5}),
        (TEXT, {"weight": 0.5}),
    ],
    ids=ids,
)
def test_a_column_with_a_meaning_is_refused_with_the_override_that_ignores_it(row, extra):
    with pytest.raises(Refused, match=next(iter(extra))) as refusal:
        read(row | extra, key="dataset_val.1")
    name = re.search(r" dataset_val\.1\.columns\.(\S+)=''", str(refusal.value))[1]
    assert read(row | extra, columns={name: ""}) == read(row)


ASKED, SAID = "Name a fruit that is sweet when it is ripe.", "A ripe fig is sweet. So the answer is: fig"
ALPACA = {"instruction": ASKED, "input": "In autumn", "output": SAID}
WHOLE = {"chosen": chat(ASKED, SAID), "rejected": chat(ASKED, "Leek")}


@pytest.mark.parametrize(
    ("row", "extra"),
    [
        (ALPACA, {"text": f"Here is a task.\n\n### Task:\n{ASKED}\n\n### Input:\nIn autumn\n\n### Reply:\n{SAID}"}),
        (ALPACA, {"prompt": f"Complete this task.\n{ASKED}", "category": "open_qa"}),
        ({"messages": chat(ASKED, SAID)}, {"prompt": ASKED.lower().replace("ripe", "rype"), "prompt_id": "f0"}),
        ({"messages": chat(ASKED, SAID)}, {"problem": ASKED, "solution": "Figs!", "answer": "Figs", "source": "x"}),
        ({"messages": chat(ASKED, SAID)}, {"instruction": ASKED, "response": SAID, "reward": -2.5}),
        ({"messages": chat(ASKED, SAID, system="S")}, {"system_prompt": "S"}),
        (WHOLE, {"prompt": ASKED, "messages": WHOLE["chosen"], "score_chosen": 8.0, "score_rejected": 2.0}),
        ({"prompt": ASKED} | WHOLE, {"messages": str(WHOLE["chosen"])}),
        ({"question": ASKED, "response": SAID}, {"id": "t0.1", "system_prompt": ""}),
        ({"question": "Sweet? (a) leek (b) fig", "answer": "b"}, {"choices": ["leek", "fig"]}),
        (CHAT, {"images": [], "image": None, "audio": "", "videos": "[]", "choices": [None], "weight": "1.0"}),
        (TEXT, {"id": 3, "url": "a", "image_url": "b", "title": "Figs", "meta": {"a": 1}, "target_audience": "all"}),
        (TEXT, {"answer": "ripe"}),
        (IDS, {"text": "fig", "messages": chat("Q", "A"), "position_ids": [0, 1, 2, 3], "seq_lengths": [4]}),
    ],
    ids=ids,
)
def test_a_column_that_is_empty_restates_the_row_or_means_nothing_is_ignored(row, extra):
    assert read(row | extra) == read(row)


def test_a_refused_column_names_its_row_and_cannot_be_skipped(shown):
    rows = [CHAT] * 40 + [CHAT | {"image": "fig.png"}]
    with pytest.raises(UserError, match=r"line 41: 'image' .* dataset\.columns\.image=''\.$"):
        shown(*rows, on_bad_row="skip")
    assert shown(*rows, **{"dataset.columns.image": ""}) == [PLAIN] * 41


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"messages": chat("Q"), "completion": "A"}, PLAIN),
        ({"text": "Q", "label": "A"}, PLAIN),
        ({"instruction": "Q", "question": "R", "output": "A"}, "user Q  R. assistant [[A.]]"),
        (
            {"instruction": "Q", "input": "C", "question": "R", "output": "A", "system": "S"},
            "system S. user Q  C  R. assistant [[A.]]",
        ),
        ({"question": "Q", "A": "x", "B": "y", "C": "z", "answer": "A"}, "user Q  A. x B. y C. z. assistant [[A.]]"),
    ],
    ids=ids,
)
def test_the_mapping_that_a_refusal_offers_trains_the_column(shown, row, trained):
    with pytest.raises(UserError) as refusal:
        shown(row)
    words = shlex.split(re.search(r"(dataset\..*)\. To ignore", str(refusal.value))[1])
    assert shown(row, **dict(word.split("=", 1) for word in words)) == [trained]


def test_a_mapping_or_a_format_decides_the_text_but_an_image_is_still_refused():
    row = {"Ask": "Q", "Reply": "A", "question": "Why?", "answer": "B"}
    assert read(row, columns={"prompt": "Ask", "completion": "Reply"}) == read(EXCHANGE)
    assert read(EXCHANGE | {"choices": ["B"]}, format=FORMAT) == read(EXCHANGE)
    with pytest.raises(Refused, match="'images'"):
        read(EXCHANGE | {"images": ["fig.png"]}, format=FORMAT)
    assert read(EXCHANGE | {"images": ["fig.png"]}, format=FORMAT, columns={"images": ""}) == read(EXCHANGE)


def test_label_ids_are_labels():
    assert read(IDS | {"label_ids": [-100, -100, 7, 6]}).trained == [False, False, True, True]


@pytest.mark.parametrize("documents", [[{"text": "D"}], '[{"text": "D"}]', ["D"], "D"], ids=str)
def test_documents_go_to_the_template(documents):
    assert read(CHAT | {"documents": documents}).variables == {"documents": [{"text": "D"}]}


@pytest.mark.parametrize("options", [{}, {"dataset__format": FORMAT}], ids=["shape", "format"])
def test_rows_that_a_weight_or_label_leaves_out_are_counted_but_not_lost(shown, tmp_path, caplog, options):
    rows = [EXCHANGE | {"weight": 1, "label": True}]
    rows += [{"prompt": "Q", "completion": f"B{n}", "weight": n % 2, "label": not n % 2} for n in range(6)]
    pandas.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    assert shown(dataset=tmp_path / "rows.csv", max_lost_share=0, **options) == [PLAIN]
    assert "3 rows dropped: its weight is 0" in caplog.text
    assert "3 rows dropped: its label is false" in caplog.text


@pytest.mark.parametrize(
    ("extra", "columns", "weight"),
    [({"weight": 0.5}, {}, 0.5), ({"sample_weight": 3}, {}, 3), ({"weight": 3}, {"weight": "weight"}, 3)],
)
def test_a_rows_weight_scales_its_loss(model_of, tmp_path, extra, columns, weight):
    messages = chat("Q", "A", "R", "B")
    messages[1]["weight"] = 0.5
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages} | extra])
    (sequence,) = prepared(model=model_of(), dataset=file, dataset__columns=columns).data.train[0].sequences
    assert set(sequence.weights.tolist()) == {0, weight / 2, weight}


@pytest.mark.parametrize("label", [0, "0", 0.0, -1, "no", "Bad", 0.25], ids=repr)
def test_a_label_that_may_mark_a_bad_answer_is_refused(shown, label):
    rows = [EXCHANGE | {"label": 1}, {"prompt": "Q", "completion": "B", "label": label}]
    with pytest.raises(UserError, match=r"line 2: 'label' is (?=.*kto)(?=.*dataset\.columns\.label='')"):
        shown(*rows, on_bad_row="skip")
    assert len(shown(*rows, dataset__columns={"label": ""})) == 2
    if label != 0.25:
        assert shown(*rows, dataset__columns={"label": "label"}) == [PLAIN]


def labelled(*answers):
    return [{"prompt": f"Q{n}", "completion": answer, "label": label} for n, (answer, label) in enumerate(answers)]


@pytest.mark.parametrize(
    "rows",
    [
        labelled(*[("spam", True), ("ham", False)] * 3),
        labelled(("spam", True), *[("ham", False)] * 4),
        labelled(*[("spam", True), ("ham", False)] * 15, ("ham", True)),
        labelled(("No", False), ("No", True), ("Yes", True)),
        labelled(("No", False), ("Yes", False), ("Yes", True)),
    ],
    ids=["two classes", "a rare class", "one slip", "a good no", "a bad yes"],
)
def test_false_is_refused_where_it_may_be_a_class_or_a_verdict(shown, rows):
    with pytest.raises(UserError, match=r"dataset\.columns\.label=''.* dataset\.columns\.label=label"):
        shown(*rows)
    assert len(shown(*rows, dataset__columns={"label": ""})) == len(rows)
    assert len(shown(*rows, dataset__columns={"label": "label"})) == sum(row["label"] for row in rows)


def test_a_label_that_repeats_the_answer_is_a_class(shown):
    assert len(shown(*labelled(("Yes", True), ("No.", False), ("0", 0), ("no", "no"), ("sport", 7)))) == 5
    mapping = {"prompt": "text", "completion": "label_text"}
    assert shown({"text": "Q", "label": 0, "label_text": "A"}, dataset__columns=mapping) == [PLAIN]


def test_one_bad_answer_to_many_prompts_is_not_a_class(shown):
    assert len(shown(*labelled(*((f"A{n}", True) for n in range(3)), *[("B", False)] * 9))) == 3


@pytest.mark.parametrize(
    "words",
    [
        "like/dislike",
        "Positive/Negative",
        "pass/fail",
        "good/poor",
        "safe/unsafe",
        "harmless/harmful",
        "👍/👎",
        "helpful/not helpful",
        "thumbs up/thumbs down",
    ],
)
def test_a_word_that_marks_a_bad_answer_is_refused_until_the_column_is_mapped(shown, words):
    good, bad = words.split("/")
    rows = labelled(*((f"A{n}", bad if n % 3 == 1 else good) for n in range(6)))
    with pytest.raises(UserError, match=rf"line 2: 'label' is '{bad}'.*kto.*dataset\.columns\.label=label"):
        shown(*rows, on_bad_row="skip")
    assert len(shown(*rows, dataset__columns={"label": "label"})) == 4


@pytest.mark.parametrize(
    "answers",
    [
        [("Positive", "positive"), ("neg", "negative"), ("So-so", "neutral")],
        [("It is positive, since it praises.", "positive"), ("Negative: it complains.", "negative")],
        [("Happy customer", "positive"), ("Angry customer", "negative")] * 3,
        [("safe", "safe"), ("unsafe\nS1", "unsafe")],
    ],
    ids=["the same word", "in a sentence", "recurring answers", "with a category"],
)
def test_a_sentiment_that_the_answer_states_is_a_class(shown, answers):
    assert len(shown(*labelled(*answers))) == len(answers)


@pytest.mark.parametrize("completion", ["{label}", "{label_text}", "{topic}"])
def test_numbered_classes_are_not_verdicts_under_a_format(shown, completion):
    topics = ["World", "Sports", "Business", "Science"] * 2
    rows = [
        {"text": f"Q{n}", "title": f"T{n}", "label": n % 4, "label_text": topic, "topic": topic}
        for n, topic in enumerate(topics)
    ]
    assert len(shown(*rows, dataset__format={"prompt": "Classify: {text}", "completion": completion})) == 8


def test_two_numbered_classes_need_an_answer_column_that_names_them(shown):
    rows = [{"text": f"Q{n}", "label": n, "label_text": text} for n, text in enumerate(["ham", "spam"])]
    assert len(shown(*rows, dataset__format={"prompt": "{text}", "completion": "{label_text}"})) == 2


def test_ratings_from_zero_beside_distinct_answers_are_refused(shown):
    with pytest.raises(UserError, match="line 1: 'label' is 0"):
        shown(*labelled(*((f"A{n}", n % 5) for n in range(20))))


def test_one_stray_number_does_not_make_verdicts_classes(shown):
    with pytest.raises(UserError, match="line 1: 'label' is 0"):
        shown(*labelled(*((f"A{n}", n % 2) for n in range(30)), ("B", 2)))
