"""A row in another tool's format trains the same tokens as the same row in our format, or is refused."""

import json
import math

import pandas
import pytest

from tests.support import tiny
from tests.support.sequences import prepared
from tests.support.tiny import chat
from torchtune_neuron import UserError
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data import preview
from torchtune_neuron.data.shapes.shape_reader import ShapeReader

PLAIN = "user Q. assistant [[A.]]"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"name": "tide", "description": "Finds the tide.", "parameters": SCHEMA}


def read(row):
    return ShapeReader(DatasetSection(source="rows")).read(row)[0]


def call(port):
    return {"type": "function", "function": {"name": "tide", "arguments": {"port": port}}}


@pytest.mark.parametrize(
    "blocks",
    [
        lambda text: [{"text": text}],
        lambda text: {"type": "text", "text": text},
        lambda text: [{"type": "text", "value": text}],
        lambda text: [{"type": "input_text", "text": text, "image": None}, {"text": "", "cache_control": {"a": 1}}],
        lambda text: [{"type": "text", "text": {"value": text, "annotations": []}}],
        lambda text: {"parts": [{"text": text}]},
    ],
)
def test_any_text_may_be_given_as_blocks(shown, blocks):
    rows = [
        {"system": blocks("S"), "messages": chat(blocks("Q"), blocks("A"))},
        {"system": blocks("S"), "prompt": blocks("Q"), "completion": blocks("A")},
    ]
    assert shown(*rows) == [f"system S. {PLAIN}"] * 2


def test_json_that_only_resembles_blocks_stays_json():
    entities = [{"text": "Paris", "type": "city"}, {"text": "Rome", "start": 3}]
    assert read({"prompt": "Q", "completion": entities}).messages[1]["content"] == json.dumps(entities)
    assert read({"messages": [{"role": "tool", "content": entities}]}).messages[0]["content"] == json.dumps(entities)
    staff = '[{"name": "Ada", "role": "chief"}]'
    assert read({"prompt": "Q", "completion": staff}).messages[1]["content"] == staff


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"Train": "false"},
        {"training": False},
        {"masked": True},
        {"loss_weight": 0.0},
        {"loss_mask": 0},
    ],
    ids=str,
)
def test_a_masked_turn_is_not_trained(shown, mark):
    messages = chat("R", "B", "Q", "A")
    messages[1] |= mark
    messages[3] |= {key: not value or value == "false" for key, value in mark.items()}
    assert shown({"messages": messages}) == [f"user R. assistant B. {PLAIN}"]


def results(*texts):
    return [{"role": "tool", "content": text} for text in texts]


ASKED, SAID = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALLS = [{"name": "tide", "arguments": {"port": port}} for port in "ab"]
AGENTS = {
    "a message for each call": {
        "functions": [TIDE],
        "messages": [ASKED, *({"role": "tool_call", "content": json.dumps(each)} for each in CALLS)]
        + [{"role": "tool_response", "content": text} for text in "12"]
        + [SAID],
    },
    "an assistant message for each call": {
        "tools": json.dumps([{"type": "function", **TIDE}]),
        "messages": [ASKED, *({"role": "assistant", "tool_calls": [call(x)]} for x in "ab"), *results(1, 2), SAID],
    },
    "LangChain": {
        "tools": [TIDE],
        "messages": [
            {"type": "human", "content": "Q"},
            {"type": "ai", "content": "", "tool_calls": [{"name": "tide", "args": {"port": x}} for x in "ab"]},
            *results("1", "2"),
            SAID,
        ],
    },
    "OpenAI's responses": {
        "tools": [{"function": TIDE}],
        "messages": [ASKED, *({"type": "function_call", **each} for each in CALLS)]
        + [{"type": "function_call_output", "output": text} for text in "12"]
        + [SAID],
    },
    "Anthropic": {
        "tools": [{"name": "tide", "description": "Finds the tide.", "input_schema": SCHEMA}],
        "messages": [
            ASKED,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "name": "tide", "input": {"port": x}} for x in "ab"],
            },
            {"role": "user", "content": [{"type": "tool_result", "content": x} for x in ("1", [{"text": "2"}])]},
            SAID,
        ],
    },
    "Bedrock": {
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "tide", "description": "Finds the tide.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            ASKED,
            {"role": "assistant", "content": [{"toolUse": {"name": "tide", "input": {"port": x}}} for x in "ab"]},
            {"role": "user", "content": [{"toolResult": {"content": [{"json": x}]}} for x in (1, 2)]},
            SAID,
        ],
    },
    "Gemini": {
        "tools": [{"functionDeclarations": [TIDE]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": x}}} for x in "ab"]},
            {"role": "user", "parts": [{"functionResponse": {"response": x}} for x in (1, 2)]},
            {"role": "model", "parts": [{"text": "A"}]},
        ],
    },
}


@pytest.mark.parametrize("name", AGENTS)
def test_every_spelling_of_two_calls_gives_one_turn(name):
    found = read(AGENTS[name])
    calling = {"role": "assistant", "content": "", "tool_calls": [call("a"), call("b")]}
    assert found.messages == [ASKED, calling, *results("1", "2"), SAID]
    assert json.dumps(found.tools) == json.dumps([{"type": "function", "function": TIDE}])


@pytest.mark.parametrize("thought", [{"type": "thinking", "thinking": "T"}, {"text": "T", "thought": True}], ids=str)
def test_a_thinking_block_is_reasoning(thought):
    answer = read({"messages": chat("Q", [thought, {"text": "A"}])}).messages[1]
    assert (answer["reasoning_content"], answer["content"]) == ("T", "A")


@pytest.mark.parametrize(
    ("value", "variables"),
    [("off", {"enable_thinking": False}), (True, {"enable_thinking": True}), ("High", {"reasoning_effort": "high"})],
)
def test_a_reasoning_switch_is_not_trained_as_reasoning(value, variables):
    found = read({"input": [ASKED], "output": "A", "reasoning": value})
    assert (found.messages, found.variables) == ([ASKED, SAID], variables)
    assert read({"messages": [ASKED, SAID | {"reasoning": value}]}).messages == [ASKED, SAID]


def test_nan_is_an_empty_cell(shown, caplog):
    rows = [
        {"instruction": "Q", "input": math.nan, "output": "A", "system": math.nan, "reasoning": math.nan},
        {"messages": [ASKED, SAID | {"tool_calls": math.nan, "weight": math.nan}], "tools": math.nan},
        {"instruction": "Q", "output": math.nan},
    ]
    assert shown(*rows) == [PLAIN] * 2
    assert "1 row dropped: the answer is empty" in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "A"), "system": [{"text": "S"}]},
        {"prompt": chat("Q", system="S"), "completion": [SAID]},
        {"prompt": [{"content": "Q", "role": "user"}], "completion": SAID, "system": "S"},
    ],
)
def test_lists_that_pandas_wrote_into_cells_are_read(shown, tmp_path, row):
    pandas.DataFrame([row]).to_csv(tmp_path / "rows.csv")
    assert shown(dataset=tmp_path / "rows.csv") == [f"system S. {PLAIN}"]


@pytest.mark.parametrize("history", [[["R", "B"]], chat("R", "B"), '[["R", "B"]]'], ids=str)
def test_history_goes_before_a_pairs_prompt(shown, history):
    row = {"instruction": "Q", "chosen": "A", "rejected": "C", "history": history, "system": "S"}
    assert shown(row) == [f"system S. user R. assistant B. user Q. assistant [[{x}.]]" for x in "AC"]


PROMPT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": f"<bos>{PROMPT}", "completion": "A<|im_end|>\n"},
        {"prompt": PROMPT.strip(), "completion": "A"},
        {"prompt": "<bos>Q", "completion": "A<eos>"},
        {"messages": chat("Q", "A<|im_end|>")},
    ],
)
def test_a_templated_row_is_templated_and_ended_once(model_of, tmp_path, row):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row, {"messages": chat("Q", "A")}])
    found, plain = preview.records(prepared(model=model_of(), dataset=rows).data.train)
    assert found == plain | {"row": 0}


@pytest.mark.parametrize(("ending", "end"), [("", 1), ("<eos>\n", 1), ("<eos><eos>", 1), ("<|im_end|>\n", 3)])
def test_text_is_ended_once(model_of, tmp_path, ending, end):
    job = prepared(model=model_of(), dataset=tiny.write_rows(tmp_path / "rows.jsonl", [{"text": f"cat{ending}"}]))
    assert next(preview.records(job.data.train))["input_ids"] == [0, *job.chat_format.tokenizer.encode("cat"), end]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<s>[INST] Q [/INST]", "completion": "A"}, "message 1 is already templated"),
        ({"prompt": "Q", "completion": "<|im_start|>assistant\nA"}, "message 2 is already templated"),
        ({"prompt": PROMPT, "chosen": "A", "rejected": "B", "system": "S"}, "already templated"),
        ({"messages": [ASKED, SAID | {"tool_calls": [{"name": "tide", "with": {"a": 1}}]}]}, "has 'with', and no"),
        ({"messages": [ASKED, SAID | {"mask": 1}]}, "'mask' must be true"),
        ({"messages": [ASKED, SAID | {"train_detail": [{"train": False}]}]}, "only part of a turn"),
        ({"prompt": [{"type": "text", "text": "Q"}, {"type": "image"}], "completion": "A"}, "takes no images"),
        ({"prompt": "[{'role': 'user', 'content': 'Q'}\n {'role': 'user'}]", "completion": "A"}, "If Python printed"),
        ({"messages": "[{'role': __import__('os').getcwd()}]"}, "If Python printed"),
        ({"messages": chat("Q", "A"), "chat_template_kwargs": [1]}, "must be an object"),
    ],
)
def test_an_ambiguous_row_is_refused(shown, row, message):
    with pytest.raises(UserError, match=message):
        shown(row)
