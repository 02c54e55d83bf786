"""No validation sample is trained."""

import json
import re

import pytest

from tests.data.test_streaming import batches_of
from tests.support import tiny
from tests.support.running import overrides
from tests.support.sequences import prepared
from torchtune_neuron import UserError
from torchtune_neuron.cli import main
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.data import token_cache
from torchtune_neuron.job.job import prepare

ROWS = [{"prompt": f"red {number}", "completion": "cat"} for number in range(20)]


def test_a_fraction_holds_out_distinct_rows_with_all_their_copies(model_of, tmp_path, caplog):
    data = prepared(model=model_of(), dataset=tiny.write_rows(tmp_path / "a.jsonl", ROWS * 5), dataset_val=0.1).data
    assert (len(data.train), len(data.validation)) == (90, 2)
    assert not set(data.train.rows % 20) & set(data.validation.rows % 20)
    assert "8 of 98 training samples are left out" in caplog.text


def test_rows_of_a_validation_file_leave_every_training_dataset(model_of, tmp_path, caplog):
    first, second, held_out = (
        str(tiny.write_rows(tmp_path / f"{number}.jsonl", rows))
        for number, rows in enumerate((ROWS[:10], ROWS[10:], ROWS[8:11]))
    )
    data = prepared(model=model_of(), dataset=[first, second], dataset_val=held_out).data
    assert data.train.rows.tolist() == [*range(8), *range(1, 10)]
    assert "3 of 20 training samples are left out" in caplog.text
    with pytest.raises(UserError, match="is in dataset_val too"):
        prepared(model=model_of(), dataset=first, dataset_val=first)


def with_reasoning(*texts):
    *earlier, last = tiny.chat(*texts)
    return [*earlier, last | {"reasoning_content": "hmm"}]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_chat_that_starts_or_continues_a_validation_chat_is_left_out(model_of, tmp_path, streaming):
    held_out = [tiny.chat("red", "cat"), tiny.chat("Hi", "Hello", "blue", "dog"), with_reasoning("tan", "fox")]
    overlapping = [
        tiny.chat("red", "cat", "More?", "No"),
        tiny.chat("Hi", "Hello"),
        with_reasoning("red", "cat"),
        tiny.chat("red", "<think>so</think>cat"),
        tiny.chat("tan", "fox"),
    ]
    distinct = [
        tiny.chat("Hi", "Hello", "green", "kept"),
        tiny.chat("red", "kept"),
        tiny.chat("red", "cat", system="kept"),
        [*tiny.chat("red"), {"role": "assistant", "content": "cat", "weight": 0}, *tiny.chat("More?", "kept")],
    ]
    train, validation = (
        tiny.write_rows(tmp_path / name, [{"messages": chat} for chat in chats])
        for name, chats in (("a.jsonl", overlapping + distinct), ("b.jsonl", held_out))
    )
    job = {"dataset.streaming": streaming, "max_steps": 1, "global_batch_size": 9, "chat_template": "chatml"}
    texts = batches_of(model_of(), dataset=train, dataset_val=validation, **job)[1](1)
    assert ["kept" in text for text in texts] == [True] * 4


@pytest.mark.parametrize("kind", ["pairs", "labelled"])
def test_a_pair_that_differs_only_by_reasoning_is_left_out(model_of, tmp_path, kind):
    pair = {"prompt": "red", "chosen": "cat", "rejected": "dog"}
    rows = [pair | {"chosen": "<think>so</think>cat"}, pair | {"rejected": "kept"}]
    train, validation = tiny.write_rows(tmp_path / "a.jsonl", rows), tiny.write_rows(tmp_path / "b.jsonl", [pair])
    settings = overrides({"model": model_of(), "dataset": train, "dataset_val": validation})
    assert prepare(load_config(DistributedConfig, None, settings), rows=kind).data.train.rows.tolist() == [1]


def test_tune_data_counts_a_streams_validation_rows_and_shows_none(model_of, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(token_cache, "_START_ROWS", 8)
    file = str(tiny.write_rows(tmp_path / "a.jsonl", ROWS))

    def preview(held_out, *flags):
        job = {"dataset": file, "dataset.streaming": True, "dataset_val": {"source": file, "split": held_out}}
        main(["data", *flags, *overrides({"model": model_of(), "max_steps": 1} | job)])
        return capsys.readouterr()

    shown, warnings = preview("train[:3]")
    assert re.findall(r"--- row (\d+)", shown) == ["3", "7"]
    assert "only the start of the stream, which has about 20 samples" in shown
    assert "3 of the stream's first 8 samples are left out" in warnings
    assert [json.loads(line)["row"] for line in preview("train[:3]", "--json").out.splitlines()] == [3, 4, 5, 6, 7]
    with pytest.raises(SystemExit):
        preview("train[:9]")
    assert "To preview later rows" in capsys.readouterr().err
