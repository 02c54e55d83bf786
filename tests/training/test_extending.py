"""A finished run can be trained further."""

import json
import shutil

import pytest
import torch

from tests.support.running import assert_same_run, column, metrics, tensors, train
from torchtune_neuron import UserError

CONSTANT = {"lr_scheduler": "constant"}


@pytest.fixture
def job(model_of, chats):
    return {"model": model_of(), "dataset": chats, "max_steps_per_epoch": 3}


def test_an_extended_lora_run_equals_the_longer_run(job, tmp_path, caplog):
    job |= CONSTANT | {"lora": True}
    train(tmp_path / "long", **job, epochs=2)
    train(tmp_path / "run", **job)
    (tmp_path / "run/scores.json").write_text("{}")
    train(tmp_path / "run", **job, epochs=2, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "run", tmp_path / "long", 0, "adapter")
    assert "Extending the run from 3 to 6 steps" in caplog.text
    assert "will not repeat" not in caplog.text
    assert not (tmp_path / "run/scores.json").exists()
    with pytest.raises(UserError, match="already trained for 6 steps"):
        train(tmp_path / "run", **job, resume_from_checkpoint=True)


def test_resuming_a_finished_lora_run_changes_nothing(job, tmp_path):
    first = train(tmp_path, **job, lora=True)
    weights = tensors(tmp_path / "final")
    (tmp_path / "scores.json").write_text("{}")
    assert train(tmp_path, **job, lora=True, resume_from_checkpoint=True) == first
    torch.testing.assert_close(tensors(tmp_path / "final"), weights, rtol=0, atol=0)
    assert (tmp_path / "scores.json").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_without_a_checkpoint_a_run_goes_on_from_its_model_with_a_fresh_optimizer(job, tmp_path, lora):
    job |= CONSTANT | ({"lora": True} if lora else {})
    train(tmp_path / "stopped", **job, save_only_model=True, save_every_n_epochs=1)
    train(tmp_path / "stopped", **job, epochs=2, resume_from_checkpoint=True)
    train(tmp_path / "run", **job)
    shutil.rmtree(tmp_path / "run/step_3", ignore_errors=True)
    with pytest.raises(UserError, match=r"finished run of 3 steps.*raise epochs"):
        train(tmp_path / "run", **job, resume_from_checkpoint=True)

    before = tensors(tmp_path / "run/final")
    train(tmp_path / "copy", **job, epochs=2, resume_from_checkpoint=tmp_path / "run")
    assert_same_run(tmp_path / "copy", tmp_path / "stopped", 0)
    torch.testing.assert_close(tensors(tmp_path / "run/final"), before, rtol=0, atol=0)
    train(tmp_path / "run", **job, epochs=2, resume_from_checkpoint=True)
    assert_same_run(tmp_path / "run", tmp_path / "stopped", 0)


def test_an_extension_follows_the_longer_runs_schedule_and_survives_a_crash(job, tmp_path, caplog):
    longer = column(train(tmp_path / "long", **job, epochs=2), "lr")
    first = train(tmp_path / "run", **job)
    with (tmp_path / "run/metrics.jsonl").open("a") as log:  # what an extension that was killed leaves
        log.write(json.dumps(first[-1] | {"step": 4}) + "\n")
    train(tmp_path / "run", **job, epochs=2, resume_from_checkpoint=True)
    assert column(metrics(tmp_path / "run"), "lr") == column(first, "lr") + longer[3:]
    assert f"at {longer[3] / max(longer):.0%} of its peak" in caplog.text


def test_an_extension_on_other_data_is_refused(job, tmp_path):
    train(tmp_path / "run", **job)
    (rows := tmp_path / "rows.jsonl").write_text("".join(job["dataset"].read_text().splitlines(True)[1:]))
    with pytest.raises(UserError, match="resume_with_changed=data"):
        train(tmp_path / "run", **job | {"dataset": rows}, epochs=2, resume_from_checkpoint=True)
