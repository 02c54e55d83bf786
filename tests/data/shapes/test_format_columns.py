"""Columns that `dataset.format` does not name count as they do in any other row."""

import re
import shlex

import pytest

from tests.support.tiny import chat
from torchtune_neuron import UserError
from torchtune_neuron.config.row_kinds import ROW_KINDS
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.shapes.marks import Refused
from torchtune_neuron.data.shapes.shape_reader import ShapeReader

ROW, FORMAT = {"Ask": "Q", "Reply": "A"}, {"prompt": "{Ask}", "completion": "{Reply}"}
EXCHANGE = {"prompt": "Q", "completion": "A"}
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}
PAIR_FORMAT = {role: f"{{{role}}}" for role in PAIR}
SETTINGS = [
    {"system": "S"},
    {"history": [["R", "B"]]},
    {"tools": [{"name": "tide", "parameters": {}}]},
    {"documents": ["D"]},
    {"enable_thinking": False},
    {"chat_template_kwargs": {"tone": "dry"}},
]
WHY = "Figs are sweet"


def read_with_layout(row, kind="chats or pairs", **options):
    return ShapeReader(DatasetSection(source="rows", **options), kind=ROW_KINDS[kind]).read(row)


def read(row, **options):
    return read_with_layout(row, **options)[0]


def follow_remedies(row, **options):
    """Applies the overrides that each refusal suggests, until the row is read."""
    for _ in range(3):
        try:
            return read(row, **options)
        except Refused as refusal:
            for word in shlex.split(re.search(r"(dataset\..*)\. To ignore", str(refusal))[1]):
                _, section, role, value = re.split(r"[.=]", word, maxsplit=3)
                options[section] = options.get(section, {}) | {role: value.replace("\\n", "\n")}
    pytest.fail(f"still refused with {options}")


@pytest.mark.parametrize("extra", [*SETTINGS, {"reasoning": WHY}], ids="".join)
def test_a_column_is_read_beside_a_format_unless_it_is_ignored(extra):
    (name,) = extra
    assert read(ROW | extra, format=FORMAT) == read(EXCHANGE | extra) != read(EXCHANGE)
    assert read(ROW | {"Mine": extra[name]}, format=FORMAT, columns={name: "Mine"}) == read(EXCHANGE | extra)
    assert read(ROW | extra, format=FORMAT, columns={name: ""}) == read(EXCHANGE)
    assert read(ROW | {name: None}, format=FORMAT) == read(EXCHANGE)


@pytest.mark.parametrize("extra", SETTINGS, ids="".join)
def test_pairs_and_bare_prompts_read_the_same_columns(extra):
    assert read(PAIR | extra, format=PAIR_FORMAT) == read(PAIR | extra)
    formatted = read({"Ask": "Q"} | extra, kind="questions", format=FORMAT)
    assert formatted == read({"prompt": "Q"} | extra, kind="questions")


@pytest.mark.parametrize(
    ("row", "templates"),
    [
        (PAIR | {"reasoning": WHY}, PAIR_FORMAT),
        (ROW | {"system": "Be brief"}, {"text": "{Ask} {Reply}"}),
        (ROW | {"cot": WHY}, {"text": "{Ask} {Reply}"}),
    ],
)
def test_a_column_that_the_format_has_no_place_for_is_refused(row, templates):
    with pytest.raises(Refused, match=f"dataset.columns.{list(row)[-1]}=''"):
        read(row, format=templates)


def test_a_format_takes_precedence_over_a_column_and_uses_it_once():
    row = ROW | {"system": "S", "reasoning": WHY, "Steps": "T"}
    built = read(row, format=FORMAT | {"system": "Route it.", "reasoning": "First, {Steps}"})
    assert built == read(EXCHANGE | {"system": "Route it.", "reasoning": "First, T"})
    inline = read(ROW | {"reasoning": WHY}, format=FORMAT | {"completion": "{reasoning}. {Reply}"})
    assert inline.messages == chat("Q", f"{WHY}. A")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": PAIR_FORMAT | {"reasoning": "{Why}"}}, "needs dataset.format.completion"),
        ({"format": FORMAT | {"reasoning": "Why"}}, "reasoning names no column"),
        ({"format": FORMAT, "columns": {"prompt": "Ask"}}, "Remove dataset.columns.prompt."),
        ({"format": FORMAT | {"system": "S"}, "columns": {"system": "Ask"}}, "Remove dataset.columns.system."),
    ],
)
def test_a_format_that_cannot_work_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        read(ROW, **options)


def test_prose_in_a_history_or_tools_column_is_not_a_chat_setting():
    example, layout = read_with_layout(ROW | {"History": "Reopened twice", "Tools": "Spanner"}, format=FORMAT)
    assert example == read(EXCHANGE)
    assert layout.description.endswith("ignored: History, Tools)")


def test_only_unused_columns_are_listed_as_ignored():
    layout = read_with_layout(ROW | {"id": 1, "weight": 0.5, "label": True, "system": "S"}, format=FORMAT)[1]
    assert layout.description == "dataset.format (columns: Ask, Reply, weight, system, label; ignored: id)"
    assert "ignored" not in read_with_layout(PAIR | {"margin": 1}, kind="scored pairs")[1].description
    assert "ignored: margin" in read_with_layout(PAIR | {"margin": 1}, kind="pairs")[1].description


@pytest.mark.parametrize("name", ["thinking", "Complex_CoT", "cot", "rationale", "Chain of thought", "r1_reasoning"])
@pytest.mark.parametrize(
    ("row", "options"),
    [
        (EXCHANGE, {}),
        ({"messages": chat("Q", "A")}, {}),
        (ROW, {"columns": {"prompt": "Ask", "completion": "Reply"}}),
        (ROW, {"format": FORMAT}),
    ],
    ids=["shape", "messages", "mapping", "format"],
)
def test_a_reasoning_column_is_refused_with_the_mapping_that_trains_it(row, options, name):
    with pytest.raises(Refused, match=r"dataset\.columns\.reasoning="):
        read(row | {name: WHY}, **options)
    assert follow_remedies(row | {name: WHY}, **options).messages == read(EXCHANGE | {"reasoning": WHY}).messages
    ignoring = options | {"columns": options.get("columns", {}) | {"reasoning": ""}}
    assert read(row | {name: WHY}, **ignoring).messages == chat("Q", "A")


@pytest.mark.parametrize(
    ("row", "extra"),
    [
        (EXCHANGE, {"has_cot": True, "num_reasoning_steps": 4, "reasoning_type": "logic", "mascot": "Owl"}),
        (EXCHANGE, {"judge_reasoning": WHY}),
        (EXCHANGE | {"completion": f"{WHY}, so A"}, {"rationale": WHY}),
        (PAIR, {"rationale": "The first answer is kinder"}),
    ],
)
def test_a_column_that_only_resembles_reasoning_is_ignored(row, extra):
    assert read(row | extra) == read(row)


@pytest.mark.parametrize("names", ["A B C", "option_a option_b option_c", "opa opb opc"])
@pytest.mark.parametrize("reasoning", ["reasoning", "rationale"])
def test_the_remedies_for_multiple_choice_keep_the_letters_and_the_reasoning(names, reasoning):
    options = dict(zip(names.split(), ["leek", "fig", "kale"], strict=True))
    found = follow_remedies({"question": "Q", **options, "answer": "B", reasoning: WHY, "system": "S"})
    assert found == read(
        {"prompt": "Q\n\nA. leek\nB. fig\nC. kale", "completion": "B", "reasoning": WHY, "system": "S"}
    )
