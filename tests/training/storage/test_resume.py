"""Saving and resuming in one process."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.support import tiny
from tests.support.running import assert_same_run, column, metrics, tensors, their_model, train
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.training import Step
from torchtune_neuron.training.storage.checkpoints import damage
from torchtune_neuron.utils.errors import Stopped, TuneError


@pytest.fixture(scope="module")
def job(model_of, chats):
    return {"model": model_of("gemma"), "dataset": chats, "dataset_val": 0.1, "epochs": 3, "tokens_per_pass": 120}


def signal_during(monkeypatch, number, kind=signal.SIGTERM):
    """Sends a signal after the first pass of a step."""
    backward = Step.backward

    def signalling(step, sums):
        backward(step, sums)
        if step.number == number:
            monkeypatch.setattr(Step, "backward", backward)
            os.kill(os.getpid(), kind)

    monkeypatch.setattr(Step, "backward", signalling)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "bf16"},
        {"dtype": "mixed", "lr_scheduler": "linear"},
        {"dtype": "fp16"},
        {"dtype": "bf16", "optimizer.state_bits": 8},
        {"lora": {"dropout": 0.2, "dora": True, "quantize_base": True, "train_tokens": ["<eos>"]}},
        {"optimizer": {"_component_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}},
        {"optimizer": {"_component_": "torch.optim.NAdam", "lr": 0.01}},
        {"optimizer": {"_component_": "torch.optim.Adafactor", "lr": 0.01}},
    ],
    ids=str,
)
def test_stopping_in_the_second_epoch_and_resuming_is_bit_identical(job, tmp_path, monkeypatch, settings):
    train(tmp_path / "whole", **job, **settings)
    signal_during(monkeypatch, 7)
    with pytest.raises(Stopped, match="after step 6") as stopped:
        train(tmp_path / "parts", **job, **settings)
    assert stopped.value.exit_status == 143
    assert column(metrics(tmp_path / "parts"), "step") == [1, 2, 3, 4, 5, 6]
    train(tmp_path / "parts", **job, **settings, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole", 0)


def test_a_validation_that_a_signal_cut_short_is_done_on_resuming(job, tmp_path, monkeypatch):
    job = job | {"tokens_per_pass": 10_000}
    train(tmp_path / "whole", **job)
    signal_during(monkeypatch, 4, signal.SIGINT)
    with pytest.raises(Stopped, match="after step 4"):
        train(tmp_path / "parts", **job)
    assert "val_loss" not in metrics(tmp_path / "parts")[-1]
    train(tmp_path / "parts", **job, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "parts", tmp_path / "whole", 0)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, []),
        ({"save_every_n_steps": 3}, [9, 12]),
        ({"save_every_n_steps": 5, "keep_last_n": 1}, [10]),
        ({"save_every_n_epochs": 1, "keep_last_n": None}, [4, 8, 12]),
        ({"save_every_n_minutes": 1e-9}, [11, 12]),
    ],
    ids=str,
)
def test_when_checkpoints_are_saved_and_which_are_kept(job, tmp_path, settings, kept):
    train(tmp_path, **job, **settings)
    assert list(RunFolder(tmp_path).checkpoints()) == kept
    for folder in RunFolder(tmp_path).checkpoints().values():
        their_model(folder)
        assert tensors(folder / "resume").keys() == tensors(job["model"]).keys()


@pytest.mark.parametrize("settings", [{}, {"save_only_model": True}, {"lora": True}], ids=str)
def test_the_best_model_outlives_rotation_and_training_stops_early(model_of, tmp_path, settings):
    def rows(name, answer):
        return tiny.write_rows(tmp_path / name, [{"messages": tiny.chat("cat", answer)}])

    job = {
        "model": model_of(),
        "dataset": rows("a.jsonl", "red dog"),
        "dataset_val": rows("b.jsonl", "red bird sings fast"),
        "epochs": 60,
    }
    rules = {"load_best_model_at_end": True, "early_stopping_patience": 4, "save_every_n_steps": 1, "keep_last_n": 1}
    losses = column(train(tmp_path / "run", **job, **rules, **settings), "val_loss")
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 4 < 60
    assert list(RunFolder(tmp_path / "run").checkpoints()) == [best, best + 4]
    result = "adapter" if "lora" in settings else "final"
    torch.testing.assert_close(
        tensors(tmp_path / "run" / result), tensors(tmp_path / f"run/step_{best}"), rtol=0, atol=0
    )


def test_resuming_says_what_is_missing_or_changed(job, tmp_path, caplog):
    train(tmp_path / "a", **job, save_every_n_steps=5, save_only_model=True, resume_from_checkpoint=True)
    assert "has no checkpoint, so the run starts afresh" in caplog.text
    assert not tensors(tmp_path / "a/step_5/resume")
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.chat_rows(30, seed=1))
    changed = job | {"dataset": other, "lr_scheduler": "linear", "resume_from_checkpoint": tmp_path / "a/step_5"}
    changed["resume_with_changed"] = "data"
    assert column(train(tmp_path / "b", **changed), "step") == list(range(1, 16))
    for words in (
        "optimizer's state starts afresh",
        "lr_scheduler.name (cosine then, linear now)",
        "the training data",
        "12 then, 15 now",
    ):
        assert words in caplog.text


def test_checkpoints_that_cannot_be_resumed_are_refused_with_a_reason(job, model_of, tmp_path):
    train(tmp_path / "a", **job, save_every_n_steps=5)
    first = tmp_path / "a/step_5"
    mistakes = {
        "is not a checkpoint": {"resume_from_checkpoint": model_of()},
        "finished run of 12 steps": {"resume_from_checkpoint": tmp_path / "a/final"},
        "saved without lora": {"resume_from_checkpoint": first, "lora": True},
        "different architecture": {"resume_from_checkpoint": first, "model": model_of()},
        "not for torch.optim.SGD": {"resume_from_checkpoint": first, "optimizer": {"_component_": "torch.optim.SGD"}},
    }
    for message, settings in mistakes.items():
        with pytest.raises(UserError, match=message):
            train(tmp_path / "b", **job | settings)
    with pytest.raises(UserError, match="checkpoints after step_5"):
        train(tmp_path / "a", **job, resume_from_checkpoint=first)
    state = first / "resume/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="from a later release"):
        train(tmp_path / "b", **job, resume_from_checkpoint=first)


def test_a_resume_keeps_the_saved_runs_dtype_and_date(job, tmp_path, monkeypatch):
    monkeypatch.setattr("torchtune_neuron.backends.CPU.auto_dtype", lambda self: "bf16")
    train(tmp_path / "a", **job, dtype="auto", chat_template_date="2020-02-02", save_every_n_steps=5)
    monkeypatch.setattr("torchtune_neuron.backends.CPU.auto_dtype", lambda self: "fp32")
    train(tmp_path / "b", **job, dtype="auto", resume_from_checkpoint=tmp_path / "a/step_10")
    assert_same_run(tmp_path / "b", tmp_path / "a", 0)
    assert "2020-02-02" in (tmp_path / "b/resolved.yaml").read_text()


class Killed(BaseException):
    """Simulates a kill: no handler catches it, and the folder is copied before any cleanup runs."""


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_fault_at_any_stage_of_a_save_leaves_a_checkpoint_that_resumes(model_of, chats, tmp_path, monkeypatch, fault):
    """tests/launcher/test_launcher.py kills a real process."""
    job = {
        "model": model_of(num_hidden_layers=1),
        "dataset": chats,
        "max_steps": 3,
        "save_every_n_steps": 1,
        "keep_last_n": 1,
    }
    train(tmp_path / "whole", **job)
    writes = [
        (os, "pwrite"),
        (os, "fsync"),
        (os, "unlink"),
        (Path, "rename"),
        (Path, "write_text"),
        (Path, "write_bytes"),
    ]
    stages, crash_at, taken, update = [], None, [], Step.update
    monkeypatch.setattr(Step, "update", lambda step: taken.append(step.number) or update(step))

    def faulty(name, original):
        def call(*arguments, **options):
            if (
                folder
                and (stages or (folder / ".step_2.partial").exists())
                and not (folder / ".step_3.partial").exists()
                and not (folder / "step_3").exists()
            ):
                stages.append(name)
                if len(stages) == crash_at:
                    if fault == "full disk":
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    shutil.copytree(folder, folder.with_suffix(".killed"))
                    raise Killed
            return original(*arguments, **options)

        return call

    for owner, name in writes:
        monkeypatch.setattr(owner, name, faulty(name, getattr(owner, name)))
    train(folder := tmp_path / "counted", **job)
    padded = [None, *stages, None]
    changes = [n for n in range(1, len(stages) + 1) if not padded[n - 1] == padded[n] == padded[n + 1]]  # of a kind
    assert set(stages) == {name for _, name in writes}
    for crash_at in [n for n in changes if fault == "kill" or stages[n - 1] != "unlink"]:
        stages.clear()
        with pytest.raises(
            Killed if fault == "kill" else TuneError, match=None if fault == "kill" else "No space left"
        ):
            train(folder := tmp_path / str(crash_at), **job)
        left, folder = folder.with_suffix(".killed") if fault == "kill" else folder, None
        # Starting afresh, or past a folder that is half written, would give the same weights.
        assert all(damage(each) is None for each in RunFolder(left).checkpoints().values())
        taken.clear()
        newest = max(RunFolder(left).checkpoints())
        train(left, **job, resume_from_checkpoint=True)
        assert taken == list(range(newest + 1, 4))
        assert_same_run(left, tmp_path / "whole", 0)
        assert not list(left.glob(".step_*"))


def test_free_space_is_checked_before_step_1(job, tmp_path, monkeypatch):
    size = (job["model"] / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 5 * size))
    with pytest.raises(UserError, match=r"The run will write .* which has .* free"):
        train(tmp_path / "run", **job, save_every_n_steps=2)
    assert not (tmp_path / "run").exists()
    assert train(tmp_path / "run", **job, save_every_n_steps=2, save_only_model=True)


def test_max_steps_below_the_checkpoints_step_is_refused(job, tmp_path):
    job = job | {"save_every_n_steps": 3}
    train(tmp_path, **job, max_steps=3)
    with pytest.raises(UserError, match=r"already trained for 3 steps\. Set max_steps=3"):
        train(tmp_path, **job, max_steps=2, resume_from_checkpoint=True)
    assert len(train(tmp_path, **job, max_steps=3, resume_from_checkpoint=True)) == 3
