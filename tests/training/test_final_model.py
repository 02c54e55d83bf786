"""`final/` is the best model after early stopping, and the val_loss given for a run is that of its `final/`."""

import json
import shutil

import pytest

from tests.support import tiny
from tests.support.running import column, tensors, train
from tests.training.test_endings import own_recipe
from torchtune_neuron import UserError, evaluate
from torchtune_neuron.evaluation.comparison import RunRecord


@pytest.fixture(scope="module")
def job(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    rows = {"dataset": "red dog", "dataset_val": "red bird sings fast"}
    files = {
        key: tiny.write_rows(folder / f"{key}.jsonl", [{"messages": tiny.chat("cat", x)}]) for key, x in rows.items()
    }
    return {"model": model_of(), **files, "epochs": 60, "val_answers": 0, "early_stopping_patience": 2}


@pytest.fixture(scope="module")
def stopped(job, tmp_path_factory):
    """A run that stopped early, with its best step and its last."""
    losses = column(train(folder := tmp_path_factory.mktemp("stopped"), **job, save_every_n_steps=1), "val_loss")
    assert losses.index(min(losses)) + 3 == len(losses)
    return folder, len(losses) - 2, len(losses)


def assert_val_loss_is_the_finals(run, job):
    measured = evaluate(run / "final", job["dataset_val"], dtype="fp32")["loss"]
    assert float(RunRecord(run).outcome("")["val_loss"]) == pytest.approx(measured, abs=1e-4)
    return measured


def test_early_stopping_alone_exports_the_best_model(job, stopped):
    run, best, _ = stopped
    assert assert_val_loss_is_the_finals(run, job) == pytest.approx(RunRecord(run).curve("val_loss")[best], abs=1e-5)


def test_a_run_without_a_result_file_is_read_by_its_model_card(stopped, tmp_path):
    """In older releases, `final/` was the last model after early stopping, or if the best checkpoint was gone."""
    folder, best, last = stopped
    run = shutil.copytree(folder, tmp_path / "run", ignore=shutil.ignore_patterns(".result.json"))
    losses = RunRecord(run).curve("val_loss")
    assert RunRecord(run).validation["val_loss"] == losses[best]
    shutil.copy(run / f"step_{last}/README.md", run / "final")
    assert RunRecord(run).validation["val_loss"] == losses[last]
    shutil.rmtree(run / "final")
    assert RunRecord(run).outcome("")["val_loss"] == "-"


def test_a_missing_best_checkpoint_is_not_replaced_by_another_model(job, stopped, tmp_path):
    folder, best, _ = stopped
    run = shutil.copytree(folder, tmp_path / "run", ignore=shutil.ignore_patterns("final", f"step_{best}"))
    with pytest.raises(UserError, match=f"step_{best} had the best val_loss.*early_stopping_patience=null"):
        train(run, **job, resume_from_checkpoint=True)
    assert not (run / "final").exists()


def test_an_older_releases_run_without_a_best_checkpoint_resumes(job, stopped, tmp_path, caplog):
    folder, best, last = stopped
    run = shutil.copytree(folder, tmp_path / "run", ignore=shutil.ignore_patterns("final", f"step_{best}"))
    file = run / f"step_{last}/resume/state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"inputs": {}}))
    train(run, **job, resume_from_checkpoint=True)
    assert f"chosen from step {last} on" in caplog.text
    assert_val_loss_is_the_finals(run, job)


def test_a_resume_into_a_new_folder_takes_the_best_checkpoint_along(job, stopped, tmp_path):
    folder, best, last = stopped
    train(tmp_path, **job, resume_from_checkpoint=folder / f"step_{last}")
    for name in ("final", f"step_{best}"):
        assert all(tensor.equal(tensors(folder / "final")[key]) for key, tensor in tensors(tmp_path / name).items())
    assert tensors(tmp_path / f"step_{best}")


def test_the_best_model_is_measured_again_when_the_validation_tokens_change(job, stopped, tmp_path):
    folder, best, last = stopped
    train(tmp_path, **job, resume_from_checkpoint=folder / f"step_{last}", chat_template="plain")
    assert assert_val_loss_is_the_finals(tmp_path, job) != pytest.approx(RunRecord(folder).curve("val_loss")[best])


def test_a_recipe_that_leaves_its_loop_is_validated_where_it_left(job, chats, tmp_path):
    settings = job | {"dataset": chats, "early_stopping_patience": None, "run_val_every_n_steps": 2}
    own_recipe(tmp_path, settings, leave_at=3)
    assert list(RunRecord(tmp_path).curve("val_loss")) == [0, 2, 3]
    assert_val_loss_is_the_finals(tmp_path, job)
