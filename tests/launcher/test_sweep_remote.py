"""A sweep's remote copy, its damaged record, and the measure by which it names the best."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import tiny
from tests.support.running import SINGLE, column, metrics, overrides
from torchtune_neuron.cli import main
from torchtune_neuron.config import load_config
from torchtune_neuron.launcher import sweep
from torchtune_neuron.launcher.ranking import measure_for
from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of

RUNS = ["optimizer.lr-1e-5", "optimizer.lr-3e-3"]


@pytest.fixture
def started(monkeypatch):
    """Lists the runs that a sweep starts, and trains them in this process."""
    commands = []

    def start(module, command):
        commands.append(command)
        main(command)
        return nullcontext(SimpleNamespace(wait=lambda: 0))

    monkeypatch.setattr(sweep, "Child", start)
    monkeypatch.setattr("torchtune_neuron.training.metrics.Metrics.draw_curves", lambda self: None)
    monkeypatch.setattr("torchtune_neuron.evaluation.comparison.draw_comparison", lambda *arguments: None)
    return commands


def run_sweep(folder, recipe=SINGLE, **settings):
    usual = {"output_dir": folder, "max_steps": 2, "val_answers": 0, "dataset_val": 0.3}
    main(["sweep", recipe, *overrides(usual | settings)])


def test_a_sweep_resumes_from_its_remote_copy(model_of, chats, tmp_path, started, capsys):
    remote, rows = tmp_path / "remote", Path(shutil.copy(chats, tmp_path))
    job = {"model": model_of(), "dataset": rows, "remote_dir": remote, "optimizer.lr": "1e-5,3e-3"}
    run_sweep(tmp_path / "first", **job)
    shown = capsys.readouterr().out

    for name in ("manifest.json", "model.safetensors"):  # an interrupted upload
        (remote / RUNS[1] / "final" / name).unlink()
    (tmp_path / "first/sweep.json").write_text("[]")
    run_sweep(tmp_path / "first", **job)
    assert capsys.readouterr().out == shown

    run_sweep(tmp_path / "fresh", **job)
    assert capsys.readouterr().out == shown.replace("first", "fresh")
    assert len(started) == 2
    for name in RUNS:
        first, fresh = (tmp_path / each / name / "final/model.safetensors" for each in ("first", "fresh"))
        assert first.read_bytes() == fresh.read_bytes()

    tiny.write_rows(rows, tiny.chat_rows(22, seed=1))
    with pytest.raises(SystemExit):
        run_sweep(tmp_path / "third", **job)
    assert "was run with other settings or data" in capsys.readouterr().err


def test_a_sweep_refuses_a_remote_dir_of_other_files(model_of, chats, tmp_path, started, capsys):
    shutil.copytree(Path(__file__).parents[1] / "released/24f3eff/sweep", tmp_path / "remote")
    with pytest.raises(SystemExit):
        run_sweep(tmp_path / "new", model=model_of(), dataset=chats, remote_dir=tmp_path / "remote", seed="0,1")
    assert "were not copied there" in capsys.readouterr().err
    assert not started


def test_a_sweep_over_beta_names_the_best_by_accuracy(model_of, pairs, tmp_path, started, capsys):
    run_sweep(tmp_path, "dpo", model=model_of(), dataset=pairs, **{"dpo.beta": "0.01,5"})
    shown = capsys.readouterr().out
    accuracies = {x: column(metrics(tmp_path / f"dpo.beta-{x}"), "val_accuracy")[-1] for x in ("0.01", "5")}
    for beta, accuracy in accuracies.items():
        is_named = f"by val_accuracy ({accuracy:.4f}): dpo.beta={beta}\n" in shown
        assert is_named == (accuracy == max(accuracies.values()))
    assert "by val_loss" not in shown


def test_runs_that_are_validated_on_different_rows_have_no_best(model_of, chats, tmp_path, started, capsys):
    run_sweep(tmp_path, model=model_of(), dataset=chats, seed="0,1", max_steps=1)
    assert "No run is named the best, since the runs are validated on different rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "axes", "name"),
    [
        ("dpo", ["optimizer.lr", "lora.rank"], "val_loss"),
        ("dpo", ["optimizer.lr", "dpo.beta", "dpo.sft_weight"], "val_accuracy"),
        ("dpo", ["dpo.beta", "dpo.loss"], None),
        ("dpo", ["model"], None),
        ("kto", ["kto.desirable_weight"], "val_accuracy"),
        ("reward_model", ["reward_model.center_weight"], "val_accuracy"),
        ("distill", ["distill.temperature"], "val_token_loss"),
        ("grpo", ["grpo.beta", "model"], "val_reward"),
        ("grpo", ["grpo.reward_weights"], None),
        (SINGLE, ["model"], "val_loss"),
        (SINGLE, ["a_recipes_own_key"], None),
    ],
)
def test_runs_are_ranked_by_a_metric_that_no_swept_key_redefines(recipe, axes, name):
    needed = {"distill": ["distill.teacher=c"], "grpo": ["grpo.rewards=last_number"]}.get(recipe, [])
    config = load_config(schema_of(load_recipe(find_recipe(recipe))), None, ["model=a", "dataset=b", *needed])
    assert measure_for(axes, [config], has_one_validation=True).name == name
