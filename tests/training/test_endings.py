"""However a run ends, what it trained is kept, and nothing broken is presented as a result."""

import errno
import json
import os
import shutil
import signal
from dataclasses import dataclass

import pytest
import torch

from tests.support.running import USUAL, assert_same_run, column, metrics, overrides, tensors, their_model, train
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.sidecars import SidecarFiles
from torchtune_neuron.config import Config, load_config
from torchtune_neuron.engine import writing
from torchtune_neuron.training import Run, Step, Trainer, token_loss
from torchtune_neuron.training.storage import output
from torchtune_neuron.utils.errors import TuneError


@pytest.fixture
def job(model_of, chats):
    return {"model": model_of(), "dataset": chats}


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (action(*arguments), original(*arguments))[1])


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *arguments: pytest.fail(f"{name} was called"))


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({}, "final"),
        ({"dtype": "bf16"}, "final"),
        ({"lora": True}, "adapter"),
        ({"lora": True}, "final"),
        ({"dataset_val": 0.2, "load_best_model_at_end": True, "run_val_every_n_steps": 1, "optimizer.lr": 1}, "final"),
    ],
    ids=str,
)
def test_a_full_disk_during_the_export_leaves_only_the_export_to_do(job, tmp_path, monkeypatch, settings, part):
    def fill(sidecars, folder, *rest):
        if folder.name == f".{part}.partial":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(tmp_path / "whole", **job, **settings)
    with monkeypatch.context() as patch:
        before(patch, SidecarFiles, "write", fill)
        with pytest.raises(TuneError, match=r"No space left.*resume_from_checkpoint=true"):
            train(tmp_path / "run", **job, **settings)
    forbid(monkeypatch, Step, "backward")
    train(tmp_path / "run", **job, **settings, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole", 0)
    assert sorted(os.listdir(tmp_path / "run")) == sorted(os.listdir(tmp_path / "whole"))


def test_sigterm_waits_for_the_export(job, tmp_path, monkeypatch):
    before(monkeypatch, SidecarFiles, "write", lambda *arguments: os.kill(os.getpid(), signal.SIGTERM))
    previous = signal.signal(signal.SIGTERM, lambda *arguments: pytest.fail("the export was not shielded"))
    try:
        train(tmp_path, **job, lora=True)
    finally:
        signal.signal(signal.SIGTERM, previous)
    their_model(tmp_path / "final")


def test_an_adapter_that_was_never_merged_is_merged_on_a_restart(job, tmp_path, monkeypatch):
    train(tmp_path / "whole", **job, lora=True)
    shutil.copytree(tmp_path / "whole", tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    forbid(monkeypatch, Step, "backward")
    train(tmp_path / "run", **job, lora=True, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole", 0)


def test_a_failure_in_a_side_file_does_not_lose_the_weights(job, tmp_path, monkeypatch, caplog):
    base = shutil.copytree(job["model"], tmp_path / "base")
    (base / "README.md").write_bytes("---\nlicense: mit\n---\nCafé".encode("cp1252"))
    (tmp_path / "private").write_text("not a licence")
    for name in ("LICENSE", "tokenizer.txt"):
        (base / name).symlink_to(tmp_path / "private")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **named: 1 / 0)
    before(monkeypatch, Trainer, "finish", lambda trainer: (base / "tokenizer.json").unlink())
    train(tmp_path / "run", **job | {"model": base}, metric_logger={"_component_": f"{__name__}.Unsteady"})
    final = tmp_path / "run/final"
    assert "license: mit" in (final / "README.md").read_text()
    assert (final / "tokenizer.json").is_file()
    assert not any(b"not a licence" in file.read_bytes() for file in final.iterdir())
    for words in ("LICENSE is a link", "curves.png could not be drawn", "Unsteady failed at step 1"):
        assert words in caplog.text


class Unsteady:
    def __init__(self, starts=True):
        assert starts, "no server"

    def log_dict(self, payload, step):
        raise ConnectionError

    def close(self):
        raise ConnectionError


def test_what_would_fail_later_is_refused_before_weights_load(job, tmp_path, monkeypatch):
    forbid(monkeypatch, Run, "build_model")
    with pytest.raises(UserError, match="Unsteady cannot start: no server"):
        train(tmp_path / "run", **job, metric_logger={"_component_": f"{__name__}.Unsteady", "starts": False})
    base = shutil.copytree(job["model"], tmp_path / "base")
    (base / "generation_config.json").write_text("{")
    with pytest.raises(UserError, match=r"generation_config\.json is not valid JSON"):
        train(tmp_path / "run", **job | {"model": base})


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        (torch.float32, {"optimizer.lr": 1e39}),
        (torch.float32, {"optimizer.lr": 1e39, "lora": True}),
        (torch.float32, {"optimizer.lr": 1e25, "optimizer.weight_decay": 1e-30, "lora.alpha": 1e20}),
        (torch.float16, {"optimizer.lr": 1e6}),
    ],
    ids=["full", "an adapter", "once merged", "once rounded"],
)
def test_weights_that_are_not_finite_are_not_exported(model_of, chats, tmp_path, stored, settings):
    with pytest.raises(TuneError, match="is not finite"):
        train(tmp_path, model=model_of(dtype=stored), dataset=chats, max_steps=1, clip_grad_norm=None, **settings)
    assert not list(tmp_path.glob("*final*"))


@pytest.mark.parametrize("asked", [True, "step_2"])
@pytest.mark.parametrize("file", ["model.safetensors", "resume/exp_avg.safetensors", "resume/state.json"])
def test_a_resume_falls_back_from_a_damaged_checkpoint_to_the_previous_one(job, tmp_path, caplog, file, asked):
    job |= {"save_every_n_steps": 1, "keep_last_n": None}
    train(tmp_path / "whole", **job)
    run = shutil.copytree(tmp_path / "whole", tmp_path / "run", ignore=shutil.ignore_patterns("final", "step_4"))
    os.truncate(run / "step_3" / file, 100)
    with pytest.raises(UserError, match=r"step_3 is damaged.*Set resume_from_checkpoint to true"):
        train(run, **job, resume_from_checkpoint=run / "step_3")
    train(run, **job, resume_from_checkpoint=asked is True or run / asked)
    assert_same_run(run, tmp_path / "whole", 0)
    assert "step_3 is damaged" in caplog.text
    assert "Download" not in caplog.text
    assert len(list(run.glob("step_3.damaged*"))) == 1


@pytest.mark.parametrize("resumes", [False, True])
def test_a_run_that_finishes_while_another_starts_is_not_overwritten(job, tmp_path, monkeypatch, resumes):
    lock = output.lock

    def after_a_rival(folder):
        monkeypatch.setattr(output, "lock", lock)
        train(folder, **job, seed=7)
        return lock(folder)

    monkeypatch.setattr(output, "lock", after_a_rival)
    with pytest.raises(UserError, match=r"contains another run|Another run wrote"):
        train(tmp_path, **job, resume_from_checkpoint=resumes)
    assert "seed: 7" in (tmp_path / "resolved.yaml").read_text()


@dataclass(kw_only=True)
class OwnConfig(Config):
    sharpness: float = 1.0


def own_recipe(folder, settings, leave_at=None, holds=False):
    with Run(load_config(OwnConfig, None, overrides({"output_dir": folder, **settings}))) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        trainer = Trainer(run, model, token_loss)
        held = trainer.steps() if holds else None
        for step in held or trainer.steps():
            for forest in step.passes():
                step.backward(token_loss(model, forest))
            step.update()
            if step.number == leave_at:
                break
        trainer.finish()


@pytest.mark.parametrize("holds", [False, True])
def test_breaking_out_of_the_loop_still_logs_the_last_step(job, tmp_path, holds):
    own_recipe(tmp_path, job | {"log_every_n_steps": 10}, leave_at=3, holds=holds)
    assert column(metrics(tmp_path), "step") == [1, 2, 3]
    assert "for 3 steps" in (tmp_path / "final/README.md").read_text()


def test_a_resume_reports_every_key_that_changes_the_result_and_no_other(job, tmp_path, caplog):
    job |= {"lora": True, "save_every_n_steps": 2}
    own_recipe(tmp_path / "first", job)
    state = tmp_path / "first/step_2/resume/state.json"
    saved = json.loads(state.read_text())
    del saved["settings"]["fp8"]  # as an earlier release wrote it
    state.write_text(json.dumps(saved))
    job["resume_from_checkpoint"] = tmp_path / "first/step_2"
    moved = shutil.copy(job["dataset"], tmp_path / "moved.jsonl")
    own_recipe(tmp_path / "same", job | {"packing": "none", "keep_last_n": 9, "lora.merge": False, "dataset": moved})
    assert "will not repeat" not in caplog.text
    changes = {"lora.dropout": 0.1, "packing": "concat", "sharpness": 2, "optimizer.lr": 2 * USUAL["optimizer.lr"]}
    own_recipe(tmp_path / "other", job | changes)
    assert [key for key in changes if f" {key} (" not in caplog.text] == []


def test_the_adapter_is_complete_before_the_merge_starts(job, tmp_path, monkeypatch):
    seen = []
    before(monkeypatch, writing, "write_merged", lambda *arguments: seen.append(tensors(tmp_path / "adapter")))
    train(tmp_path, **job, lora=True)
    assert seen[0]
    torch.testing.assert_close(seen, [tensors(tmp_path / "adapter")], rtol=0, atol=0)
