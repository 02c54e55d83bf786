"""The order of a shuffled stream: one that is sorted by label, and one from the Hub."""

import json

import datasets
import pytest

from tests.data.test_streaming import batches_of, numbered
from tests.support import tiny
from torchtune_neuron import UserError
from torchtune_neuron.data import sorted_streams, stream, token_cache
from torchtune_neuron.data.readers import arrow_source

JOB = {"dataset.streaming": True, "max_steps": 40, "global_batch_size": 30}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(stream, "_WINDOW_ROWS", 200)
    monkeypatch.setattr(token_cache, "_START_ROWS", 8)


def labelled(path, label_of, count=900):
    return tiny.write_rows(path, [{"prompt": f"{row:05}", "answer": label_of(row)} for row in range(count)])


def labels(texts):
    return {label for label in ("cat", "dog", "bird") if any(label in text for text in texts)}


@pytest.mark.parametrize("layout", ["long runs", "short runs", "a file each"])
def test_a_sorted_stream_gives_mixed_steps_and_resumes_exactly(model_of, tmp_path, layout):
    if layout == "a file each":
        for part, label in enumerate(("cat", "dog", "bird")):
            numbered(tmp_path / f"{label}.jsonl", range(300 * part, 300 * part + 300), label)
    else:
        run = 300 if layout == "long runs" else 150
        labelled(tmp_path / "rows.jsonl", lambda row: ("cat", "dog", "bird")[row // run % 3])
    batches, texts = batches_of(model_of(), dataset=tmp_path, **JOB)
    steps = [(texts(step), json.loads(json.dumps(batches.place(step)))) for step in range(1, 34)]
    assert all(len(labels(each)) == 3 for each, _ in steps)
    assert len({text for each, _ in steps[:30] for text in each}) == 900
    resumed, texts = batches_of(model_of(), dataset=tmp_path, **JOB)
    for step in (9, 30, 32):
        resumed.seek(step, steps[step - 1][1])
        assert texts(step + 1) == steps[step][0]


@pytest.mark.parametrize("inline", [False, True], ids=["a reasoning column", "think tags"])
def test_a_sorted_stream_is_detected_by_its_answers_and_not_their_reasoning(model_of, tmp_path, inline):
    def row(number):
        label, reasoning = ("cat", "dog", "bird")[number // 300], f"since {number}"
        answer = (
            {"answer": f"<think>{reasoning}</think>{label}"} if inline else {"answer": label, "reasoning": reasoning}
        )
        return {"prompt": f"{number:05}"} | answer

    file = tiny.write_rows(tmp_path / "rows.jsonl", list(map(row, range(900))))
    assert len(labels(batches_of(model_of(), dataset=file, chat_template="chatml", **JOB)[1](1))) == 3


def test_only_a_sorted_stream_is_refused_for_its_size(model_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_streams, "MAX_BYTES", 1 << 17)

    def prepare(label_of, **settings):
        return batches_of(model_of(), dataset=labelled(tmp_path / "rows.jsonl", label_of, 2000), **JOB, **settings)

    for run in (100, 300):
        with pytest.raises(UserError, match=r"is sorted by its answers.*remove dataset\.streaming"):
            prepare(lambda row: str(row // run))  # noqa: B023
    prepare(lambda row: str(row // 300), shuffle=False)
    for label_of in (lambda row: "cat", lambda row: "cat" if row % 97 else "dog", lambda row: str(row // 5)):
        assert len(prepare(label_of)[1](1)) == 30


def test_a_checkpoint_without_an_order_resumes_with_window_shuffling(model_of, tmp_path):
    file = labelled(tmp_path / "rows.jsonl", lambda row: "cat" if row < 450 else "dog")
    batches, texts = batches_of(model_of(), dataset=file, **JOB)
    batches.seek(1, {"streams": [{"lap": 0, "window": 0, "row": 30, "rows": 0, "used": 0}], "samples": 30, "laps": 0})
    assert labels(texts(2)) == labels(texts(31)) == {"cat"}


def test_a_stream_trains_no_validation_row(model_of, tmp_path, caplog):
    rows, held_out = numbered(tmp_path / "rows.jsonl", range(40)), numbered(tmp_path / "val.jsonl", range(30, 50))
    batches, texts = batches_of(model_of(), dataset=rows, dataset_val=held_out, **JOB)
    assert {text.partition("user\n")[2][:4] for step in (1, 2) for text in texts(step)} == {"0000", "0001", "0002"}
    batches.announce()
    assert "10 samples were not trained" in caplog.text
    with pytest.raises(UserError, match="is also in dataset_val"):
        batches_of(model_of(), dataset=rows, dataset_val=rows, **JOB)[1](1)


def test_a_hub_stream_is_shuffled_by_us_and_from_several_files(model_of, tmp_path, monkeypatch):
    files = [numbered(tmp_path / f"{part}.jsonl", range(1000 * part, 1000 * part + 25)) for part in range(12)]
    table = datasets.load_dataset("json", data_files=files, streaming=True, split="train")
    monkeypatch.setattr(arrow_source, "_hub_revision", lambda name: "abc")
    monkeypatch.setattr(arrow_source, "_ROWS_PER_TURN", 5)
    monkeypatch.setattr(stream, "_WINDOW_ROWS", 30)
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, **options: table)
    monkeypatch.delattr(datasets.IterableDataset, "shuffle")
    texts = batches_of(model_of(), dataset="org/name", **JOB)[1]
    first, second = ([text for step in steps for text in texts(step)] for steps in (range(1, 11), range(11, 21)))
    assert len(set(first)) == 300
    assert sorted(first) == sorted(second)
    assert set(first[:30]) != set(second[:30])
    assert len({text.partition("user\n")[2][:2] for text in first[:30]}) == 6
