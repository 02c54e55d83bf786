"""Rows that are read as prompts: for rewards, or as questions to answer."""

import math

import pytest
import transformers

from tests.support import tiny
from tests.support.sequences import prepared
from tests.support.tiny import chat
from torchtune_neuron import UserError
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.data.preparing import prepare_data


@pytest.fixture
def read(model_of, chats, tmp_path):
    chat_format = prepared(model=model_of(), dataset=chats).chat_format

    def read(row, *options, kind="prompts"):
        """A row's prompt as text, and the columns that the rewards get."""
        file = tiny.write_rows(tmp_path / "rows.jsonl", [row])
        config = load_config(DistributedConfig, None, [f"model={model_of()}", f"dataset={file}", *options])
        dataset = prepare_data(config, chat_format, 512, kind).train
        sequence = dataset[0].sequences[0]
        prompt = sequence.tokens[: sequence.weights.nonzero()[0][0]].tolist()
        return prompt, dataset.extra(0).get("columns")

    return read


@pytest.mark.parametrize("name", ["context", "input", "choices", "question"])
def test_a_column_beside_prompt_is_only_for_the_rewards(read, name):
    assert read({"prompt": "Q", name: "fig"}) == (read({"prompt": "Q"})[0], {name: "fig"})


def test_an_instructions_input_and_a_mapped_context_are_in_the_prompt(read):
    whole = read({"prompt": "Q\n\nfig"})[0]
    assert read({"instruction": "Q", "input": "fig"})[0] == whole
    assert read({"question": "Q", "context": "fig"})[0] == whole
    assert read({"prompt": "Q", "context": "fig"}, "dataset.columns.context=context")[0] == whole


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "context": "fig", "completion": "A"},
        {"prompt": "Q", "messages": chat("Q", "A", "R", "B")[:2], "system": "S"},
        {"prompt": "Q", "messages": chat("Q", "A", system="S")},
        {"prompt": "Task: Q", "instruction": "Q", "input": "fig", "output": "A"},
    ],
    ids="+".join,
)
def test_a_question_gets_the_same_prompt_as_in_training(read, row):
    assert read(row | {"weight": 0, "label": False}, kind="questions")[0] == read(row, kind="chats or pairs")[0]


def test_questions_need_no_mapped_answer_but_rewards_do(read):
    mapping = ["dataset.columns.prompt=Ask", "dataset.columns.completion=Reply"]
    assert read({"Ask": "Q"}, *mapping, kind="questions")[0] == read({"prompt": "Q"})[0]
    with pytest.raises(UserError, match="no row gives that column"):
        read({"Ask": "Q", "answer": "A"}, *mapping)


@pytest.mark.parametrize(
    ("columns", "options", "answer"),
    [
        ({"answer": "long", "short": "7"}, ["dataset.columns.answer=short"], "7"),
        ({"answer": "long", "short": ""}, ["dataset.columns.completion=short"], None),
        ({"answer": "long", "short": "7"}, ["dataset.format={prompt: '{prompt}', completion: '{short}'}"], "7"),
        ({"answer": " "}, [], None),
        ({"answer": math.nan}, [], None),
        ({"answer": 0}, [], 0),
        ({"answer": []}, [], []),
        ({"reward_model": {"style": "rule", "ground_truth": "7"}}, [], "7"),
    ],
    ids=str,
)
def test_rewards_get_the_rows_reference_answer(read, columns, options, answer):
    assert read({"prompt": "Q"} | columns, *options)[1]["answer"] == answer


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "answer": "#DIV/0!"}, "line 1: its answer is the spreadsheet error #DIV/0!"),
        ({"prompt": "Q", "images": ["fig.png"]}, "columns.images=''"),
        ({"prompt": "Q", "documents": ["fig"]}, "columns.documents=''"),
        ({"question": "Q", "choices": ["fig", "leek"], "answer": 0}, "columns.choices=''"),
        ({"prompt": "Q", "weight": 0}, "its weight is 0"),
    ],
)
def test_a_row_that_cannot_be_rewarded_is_refused(read, row, message):
    with pytest.raises(UserError, match=message):
        read(row)


@pytest.mark.parametrize("start", ["The answer is", "<think>\n"])
def test_the_start_of_an_answer_is_continued_as_in_transformers(read, model_of, start):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_of())
    text = tokenizer.apply_chat_template(chat("Q", start), continue_final_message=True, tokenize=False)
    assert read({"prompt": chat("Q", start)}) == (tokenizer.encode(text, add_special_tokens=False), {})
    prompt, columns = read({"messages": chat("Q", start)})
    assert (prompt, columns["answer"]) == (read({"prompt": "Q"})[0], start)
