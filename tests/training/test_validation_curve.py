"""Validation before step 1, and between the validations that the user schedules."""

import json

import pytest

from tests.support import tiny
from tests.support.running import column, train
from torchtune_neuron import evaluate
from torchtune_neuron.job.defaults import curve_period
from torchtune_neuron.training.curves import panels_of


@pytest.fixture
def job(model_of, tmp_path):
    rows = tiny.chat_rows(50)
    files = {"dataset": rows[2:], "dataset_val": rows[:2]}
    return {"model": model_of()} | {
        key: tiny.write_rows(tmp_path / f"{key}.jsonl", part) for key, part in files.items()
    }


def test_the_curve_starts_at_the_base_models_loss_and_has_points_within_the_epoch(job, tmp_path):
    lines = train(tmp_path / "run", **job)
    assert column(lines, "step") == list(range(1, len(lines) + 1))
    curve = panels_of(lines)["loss"]["validation"]
    assert list(curve) == [0, 2, 4, 6, 8]
    assert curve[0] == pytest.approx(evaluate(job["model"], job["dataset_val"], dtype="fp32")["loss"], rel=1e-5)
    assert {json.loads(line)["step"] for line in (tmp_path / "run/val_answers.jsonl").open()} == {8}


def test_the_untrained_model_is_never_the_best_and_the_curves_points_do_not_use_up_patience(job, tmp_path, caplog):
    lines = train(tmp_path / "run", **job, optimizer__lr=3.0, early_stopping_patience=1)
    assert lines[0]["initial_val_loss"] < min(column(lines, "val_loss"))
    assert "before training. Try a lower" in caplog.text
    assert len(lines) == 8
    best = min((line for line in lines if "val_loss" in line), key=lambda line: line["val_loss"])
    assert json.loads((tmp_path / "run/.result.json").read_text())["step"] == best["step"]


@pytest.mark.parametrize(("held_out", "period"), [(50, 100), (400, 143), (1000, 167), (2000, None)])
def test_the_points_take_a_small_share_of_the_time(held_out, period):
    assert curve_period(1000, 10_000, held_out) == period


def test_each_method_is_plotted_by_what_judges_it():
    usual = {"step": 1, "loss": 1.0, "lr": 0.1, "grad_norm": 1.0}
    assert list(panels_of([usual | {"accuracy": 0.5, "margin": 0.0}]))[:3] == ["loss", "accuracy", "margin"]
    assert list(panels_of([usual | {"reward": 0.5}])) == ["reward", "lr", "grad_norm"]
