"""Compares `dataset.streaming` with the same data tokenized in advance."""

import gzip
import json
import math
import random
from collections import Counter

import datasets
import pytest

from tests.support import tiny
from tests.support.running import DISTRIBUTED, assert_same_run, metrics, overrides, train, train_on_ranks
from tests.support.sequences import prepared
from torchtune_neuron import UserError
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.data import stream, token_cache
from torchtune_neuron.data.encoding.encoder import Encoder
from torchtune_neuron.data.readers import sources
from torchtune_neuron.job.job import prepare


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(stream, "_WINDOW_ROWS", 9)
    monkeypatch.setattr(token_cache, "_START_ROWS", 8)


def numbered(path, numbers, answer="cat"):
    return str(tiny.write_rows(path, [{"prompt": f"{number:05}", "answer": answer} for number in numbers]))


def batches_of(model, **settings):
    job, _, batches = prepare(load_config(DistributedConfig, None, overrides({"model": model, **settings})))

    def texts(step):
        samples = batches.samples(batches.batch(step).samples)
        return [job.chat_format.tokenizer.decode(each.sequences[0].tokens.tolist()) for each in samples]

    return batches, texts


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"drop_last": True, "global_batch_size": 5},
        {"global_batch_size": 7},
        {"global_batch_size": None, "global_batch_tokens": 300},
        {"recipe": "dpo"},
        {"recipe": "reward_model"},
        {"recipe": "kto"},
    ],
    ids=str,
)
def test_an_unshuffled_stream_equals_the_unstreamed_run(model_of, chats, pairs, tmp_path, settings):
    rows = pairs if "recipe" in settings or settings.get("global_batch_size") == 7 else chats
    job = {"model": model_of(), "dataset": rows, "shuffle": False, "max_steps": 8} | settings
    job["dataset_val"] = {"source": str(rows), "split": "train[2:4]"}
    train(tmp_path / "whole", **job)
    train(tmp_path / "streamed", **job, dataset__streaming=True)
    assert_same_run(tmp_path / "streamed", tmp_path / "whole", 1e-4)


def test_in_file_order_several_sources_take_turns(model_of, tmp_path):
    sources = [{"source": numbered(tmp_path / f"{n}.jsonl", range(100 * n, 100 * n + 11)), "weight": n} for n in (1, 2)]
    job = {"shuffle": False, "max_steps": 14}
    whole = batches_of(model_of(), dataset=sources, **job)[1]
    streamed = batches_of(model_of(), dataset=[sources[0] | {"streaming": True}, sources[1]], **job)[1]
    assert [streamed(step) for step in range(1, 15)] == [whole(step) for step in range(1, 15)]


def test_shuffled_each_epoch_has_every_row_once_in_a_new_order(model_of, tmp_path):
    for part in range(3):
        numbered(tmp_path / f"{part}.jsonl", range(20 * part, 20 * part + 20))
    texts = batches_of(model_of(), dataset=tmp_path, dataset__streaming=True, max_steps=20)[1]
    first, second = ([text for step in steps for text in texts(step)] for steps in (range(1, 11), range(11, 21)))
    assert len(set(first)) == 60
    assert sorted(first) == sorted(second) not in (first, second)
    assert first != second


def test_sources_mix_by_weight_and_size(model_of, tmp_path):
    sources = [
        {"source": numbered(tmp_path / "a.jsonl", range(300), "cat"), "streaming": True},
        {"source": numbered(tmp_path / "b.jsonl", range(50), "dog"), "weight": 2},
    ]
    texts = batches_of(model_of(), dataset=sources, max_steps=20, global_batch_size=100)[1]
    counts = Counter("cat" in text for step in range(1, 21) for text in texts(step))
    assert counts[True] / 2000 == pytest.approx(300 / 400, abs=0.03)


@pytest.mark.parametrize("name", ["rows.jsonl", "escaped.jsonl", "rows.jsonl.gz", "rows.csv"])
def test_a_files_rows_are_estimated_in_any_script_and_format(model_of, tmp_path, monkeypatch, name):
    monkeypatch.setattr(sources, "_SAMPLED_BYTES", 1 << 20)
    draw = random.Random(0)
    texts = ["".join(chr(draw.randrange(0x4E00, 0x9000)) for _ in range(30)) for _ in range(20_000)]
    lines = [json.dumps({"prompt": text, "answer": "cat"}, ensure_ascii="escaped" in name) for text in texts]
    content = "\n".join(["prompt,answer", *(f"{text},cat" for text in texts)] if "csv" in name else lines).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name else content)
    job = prepared(model=model_of(), dataset=tmp_path / name, dataset__streaming=True, max_steps=1)
    assert job.data.train.parts[0].size == pytest.approx(20_000, rel=0.05)


def test_a_change_past_the_start_changes_the_fingerprint(model_of, tmp_path):
    def fingerprint(rows):
        file = numbered(tmp_path / "rows.jsonl", range(rows))
        return batches_of(model_of(), dataset=file, dataset__streaming=True, max_steps=1)[0].fingerprint

    assert fingerprint(30) == fingerprint(30) != fingerprint(20)


@pytest.mark.parametrize("size", [2, 9])
def test_dpo_resumes_with_another_batch_size_and_the_right_reference(model_of, pairs, tmp_path, size):
    mix = [{"source": str(pairs), "streaming": True}, {"source": str(pairs), "split": "train[3:]"}]
    job = {"recipe": "dpo", "model": model_of(), "dataset": mix, "max_steps": 5, "optimizer.lr": 1e-12}
    train(tmp_path / "first", **job, global_batch_size=6, save_every_n_steps=3)
    train(tmp_path / "resumed", **job, global_batch_size=size, resume_from_checkpoint=tmp_path / "first/step_3")
    assert [line["loss"] for line in metrics(tmp_path / "resumed")[-2:]] == pytest.approx([math.log(2)] * 2, abs=1e-4)


@pytest.mark.parametrize(("mixed", "drop_last"), [(False, False), (True, False), (True, True)])
def test_a_resume_at_any_step_is_exact_and_tokenizes_almost_nothing_again(
    model_of, tmp_path, monkeypatch, mixed, drop_last
):
    texts = [{"text": " ".join(tiny.WORDS[: number % 12]) + "." * number} for number in range(40)]  # some are split
    sources = [{"source": str(tiny.write_rows(tmp_path / "a.jsonl", texts)), "streaming": True}]
    if mixed:
        sources.append({"source": numbered(tmp_path / "b.jsonl", range(30))})
    job = {"dataset": sources, "max_steps": 30, "max_seq_len": 32, "drop_last": drop_last}
    batches, whole = batches_of(model_of(), **job)
    steps = [(whole(step), json.loads(json.dumps(batches.place(step)))) for step in range(1, 31)]
    tokenized, samples = [], Encoder.samples
    monkeypatch.setattr(Encoder, "samples", lambda self, rows: (tokenized.extend(rows), samples(self, rows))[1])
    resumed, texts = batches_of(model_of(), **job)
    for step in range(1, 28):
        tokenized.clear()
        resumed.seek(step, steps[step - 1][1])
        assert texts(step + 1) == steps[step][0]
        assert len(tokenized) <= 2 * 9 * len(sources)
        assert (texts(step + 2), json.loads(json.dumps(resumed.place(step + 2)))) == steps[step + 1]


def test_a_late_bad_row_saves_a_checkpoint_and_the_resumed_run_counts_it(model_of, tmp_path, caplog):
    rows = [{"prompt": str(number), "answer": "" if number == 3 else "cat"} for number in range(40)]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [*rows[:20], 5, *rows[20:]])
    job = {"model": model_of(), "dataset": file, "dataset.streaming": True, "shuffle": False, "max_steps": 9}
    with pytest.raises(UserError, match="line 21"):
        train(tmp_path / "run", **job)
    assert len(metrics(tmp_path / "run")) == 3
    caplog.clear()
    train(tmp_path / "run", **job, on_bad_row="skip", resume_from_checkpoint=True)
    ending = caplog.text.partition("as far as it was read")[2]
    assert "1 row dropped: the answer is empty" in ending
    assert "1 row dropped: broken" in ending
    train(tmp_path / "whole", **job | {"dataset.streaming": False}, on_bad_row="skip")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_streamed_run_resumes_on_another_number_of_devices(model_of, chats, tmp_path, monkeypatch):
    monkeypatch.undo()  # the other processes use the real window sizes
    job = {"model": model_of(), "dataset": chats, "dataset.streaming": True, "max_steps": 7, "save_every_n_steps": 3}
    train(tmp_path / "whole", DISTRIBUTED, **job)
    train_on_ranks(tmp_path, 2, {"resumed": job | {"resume_from_checkpoint": tmp_path / "whole/step_3"}})
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", 2e-4)


def test_a_hub_dataset_streams_through_datasets(model_of, chats, tmp_path, monkeypatch):
    """Uses the streaming reader of `datasets`, on a local file instead of a Hub repository."""
    load = datasets.load_dataset
    monkeypatch.setattr("torchtune_neuron.data.readers.arrow_source._hub_revision", lambda name: "abc")
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *names, revision, streaming, split: load(
            "json", data_files=str(chats), streaming=streaming, split=split
        ),
    )
    job = {"dataset.split": "train[2:20]", "shuffle": False, "max_steps": 7}
    streamed = batches_of(model_of(), dataset="org/name", dataset__streaming=True, **job)[1]
    whole = batches_of(model_of(), dataset=chats, **job)[1]
    assert [streamed(step) for step in range(1, 8)] == [whole(step) for step in range(1, 8)]
    shuffled = batches_of(model_of(), dataset="org/name", dataset__streaming=True, max_steps=4)[1]
    assert len({text for step in range(1, 5) for text in shuffled(step)}) == 22


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": None}, "needs max_steps"),
        ({"dataset_val": 0.1}, "cannot be held out"),
        ({"dataset.split": "train[:50%]"}, "must count rows"),
        ({"dataset.weight": 0.5, "shuffle": False}, "whole number"),
    ],
)
def test_options_that_need_the_streams_length_are_refused(model_of, chats, settings, message):
    with pytest.raises(UserError, match=message):
        batches_of(model_of(), **{"dataset": chats, "dataset.streaming": True, "max_steps": 2} | settings)
