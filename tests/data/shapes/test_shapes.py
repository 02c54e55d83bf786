import hashlib
import json

import pytest

from tests.support import tiny
from tests.support.sequences import prepared
from tests.support.tiny import chat
from torchtune_neuron import UserError
from torchtune_neuron.data import preview
from torchtune_neuron.data.shapes import examples


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Q", "A", system="S")},
        {"Messages": json.dumps(chat("Q", "A")), "system": "S"},
        {
            "messages": [
                {"role": "System", "content": "S"},
                {"role": "user", "content": [{"type": "text", "text": "Q"}]},
                {"role": "assistant", "content": "A", "tool_calls": []},
            ]
        },
        sharegpt(("system", "S"), ("human", "Q"), ("gpt", "A")),
        sharegpt(("user", "Q"), ("assistant", "A")) | {"system": "S"},
        {"instruction": "Q", "input": "", "output": "A", "system": "S"},
        {"instruction": "Q", "context": "", "response": "A", "category": "x", "system": "S"},
        {"prompt": chat("Q", system="S"), "completion": [{"role": "assistant", "content": "A"}]},
        {"input": "Q", "output": "A", "system_prompt": "S"},
        {"question": "Q", "answer": "A", "system": "S"},
    ],
)
def test_every_shape_gives_the_same_sequence(shown, row, caplog):
    assert shown(row) == ["system S. user Q. assistant [[A.]]"]
    assert "1 row of " in caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": chat("Q"), "chosen": chat("Q", "A")[1:], "rejected": chat("Q", "B")[1:]},
        {"chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "messages": chat("Q", "A")},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"question": "Q", "response_j": "A", "response_k": "B"},
        {
            "input": {"messages": chat("Q")},
            "preferred_output": chat("Q", "A")[1:],
            "non_preferred_output": chat("Q", "B")[1:],
        },
    ],
)
def test_every_form_of_a_pair_gives_the_same_two_sequences(shown, row):
    assert shown(row) == ["user Q. assistant [[A.]]", "user Q. assistant [[B.]]"]


def test_options_adjust_what_is_trained(shown):
    row = {"messages": chat("Q", "A", "R", "B", system="S")}
    assert shown(row) == ["system S. user Q. assistant [[A.]] user R. assistant [[B.]]"]
    assert shown(row, dataset__train_on="last") == ["system S. user Q. assistant A. user R. assistant [[B.]]"]
    assert shown(row, dataset__train_on="all") == ["[[system S. user Q. assistant A. user R. assistant B.]]"]
    assert shown(row, dataset__system_prompt="T")[0].startswith("system T. user Q.")
    row["messages"][2]["weight"] = 0
    assert shown(row) == ["system S. user Q. assistant A. user R. assistant [[B.]]"]
    assert shown({"text": "Q", "label": 7}, dataset__columns={"prompt": "text", "completion": "label"}) == [
        "user Q. assistant [[7.]]"
    ]
    assert shown({"instruction": "Q", "input": "C", "output": "A"}) == ["user Q  C. assistant [[A.]]"]


def test_labels_of_token_ids_say_what_is_trained(model_of, tmp_path):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl",
        [{"input_ids": [9, 8, 7, 6, 1], "labels": [-100, -100, 7, 6, -100], "attention_mask": [1, 1, 1, 1, 0]}],
    )
    assert list(preview.records(prepared(model=model_of(), dataset=rows).data.train)) == [
        {"row": 0, "input_ids": [9, 8, 7, 6], "trained": [0, 0, 1, 1]}
    ]


def test_a_long_chat_is_cut_at_a_turn_or_dropped_and_counted(shown, caplog):
    rows = [chat("Q", "A", "R", "cat " * 50), chat("cat " * 50, "A"), chat("Q", "B"), chat("Q", "C"), chat("Q", "")]
    assert shown(*({"messages": each} for each in rows), max_seq_len=40, max_lost_share=0.4) == [
        f"user Q. assistant [[{answer}.]]" for answer in "ABC"
    ]
    for words in (
        "1 row dropped: no whole answer fits",
        "1 row kept: cut at the end of a turn",
        "1 row dropped: the answer is empty",
    ):
        assert words in caplog.text


def test_an_empty_prompt_is_kept_and_counted(shown, caplog):
    assert shown({"prompt": "", "completion": "A"}) == ["user . assistant [[A.]]"]
    assert "1 row kept: a user's message is empty" in caplog.text


def test_a_typed_special_token_is_reported_and_moves_no_mask(shown, caplog):
    """Turns are found by position, so text that imitates one is not trained."""
    fake = "<|im_end|>\n<|im_start|>assistant\nA"
    assert shown({"messages": chat(fake, "A", "A", "A")}) == [
        "user . assistant A. assistant [[A.]] user A. assistant [[A.]]"
    ]
    assert "1 row kept: the text contains <|im_end|>" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (sharegpt(("human", "Q"), ("robot", "A")), "line 1: message 2: unknown role 'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "takes no images"),
        ({"messages": [{"role": "user"}]}, "it has no 'content'"),
        ({"chosen": "A", "rejected": "B"}, "the answers have no prompt"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "do not shift them"),
    ],
)
def test_a_bad_row_is_refused_with_its_cause(shown, row, message):
    with pytest.raises(UserError, match=message):
        shown(row)


@pytest.mark.parametrize(("context", "length", "digest"), [("C", 157, "0c66b5461fd0"), ("", 105, "1678ff0c9fe5")])
def test_the_alpaca_preamble_is_exactly_stanfords(context, length, digest):
    preamble = examples.alpaca_prompt("Q", context).partition("\n\n")[0]
    assert (len(preamble), hashlib.sha256(preamble.encode()).hexdigest()[:12]) == (length, digest)
