"""The recipes of 24f3eff, and all that it stored. Never change the files under `24f3eff/`.

That commit ran its recipes on the model and the generated rows of `format_1/`. Absolute paths were then made relative.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.running import column, command, environment, metrics, tensors
from torchtune_neuron import evaluate
from torchtune_neuron.cli import main

RECIPES = ["full_finetune_single_device", "full_finetune_distributed", "dpo", "distill", "kto", "reward_model", "grpo"]


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """A copy to work in, since some commands write into a run's folder."""
    for name in ("format_1", "24f3eff"):
        shutil.copytree(Path(__file__).with_name(name), tmp_path / name)
    monkeypatch.chdir(tmp_path / "24f3eff")


def arguments(recipe, run=None):
    config = f"outputs/{run or recipe}/config.yaml"
    return ["run", f"recipes/{recipe}.py", "--config", config, "output_dir=again", "remote_dir=null"]


def assert_same_metrics(run):
    ours, theirs = metrics("again"), metrics(f"outputs/{run}")
    for name in theirs[-1].keys() - {"seconds", "peak_memory", "tokens_computed"}:
        # At step 1 the model equals its reference, so the accuracy counts the signs of rounding errors.
        first = 1 if name == "accuracy" and abs(theirs[0]["margin"]) < 1e-5 else 0
        assert column(ours, name)[first:] == pytest.approx(column(theirs, name)[first:], rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_and_its_config_give_the_released_losses(recipe):
    main(arguments(recipe))
    assert_same_metrics(recipe)


@pytest.mark.long  # its recipe is that of format_1, which the usual run covers
@pytest.mark.skipif(not os.environ.get("XLA_PYTHON"), reason="XLA_PYTHON is not set")
def test_so_does_the_xla_recipe():
    words = command(*arguments("full_finetune_xla", "full_finetune_distributed"), "device=xla")[1:]
    variables = environment(PJRT_DEVICE="CPU", XLA_FLAGS="--xla_backend_optimization_level=0")
    subprocess.run([os.environ["XLA_PYTHON"], *words], env=variables, check=True, timeout=400)
    assert_same_metrics("full_finetune_distributed")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_checkpoint_resumes(recipe, capsys):
    main([*arguments(recipe), f"resume_from_checkpoint=outputs/{recipe}/step_2"])
    assert_same_metrics(recipe)
    log = capsys.readouterr().err
    assert "Resuming from" in log
    assert "changed" not in log


def test_a_remote_copy_resumes_on_a_fresh_machine(capsys):
    shutil.rmtree("remote/adapter")
    main([*arguments("full_finetune_distributed"), "remote_dir=remote", "resume_from_checkpoint=true"])
    assert "Resuming from" in capsys.readouterr().err
    expected = tensors("outputs/full_finetune_distributed/adapter")
    torch.testing.assert_close(tensors("remote/adapter"), expected, rtol=1e-3, atol=1e-4)


def test_a_model_is_asked_as_it_was_trained_and_its_scores_are_shown(capsys):
    run = Path("outputs/full_finetune_single_device")
    (stored,) = json.loads((run / "scores.json").read_text())["scores"].values()
    copy = shutil.copytree(run / "final", "copy")
    assert evaluate(copy, "tickets.jsonl", dtype="fp32")["loss"] == pytest.approx(stored["loss"], rel=1e-5)
    main(["compare", str(run), "outputs/dpo"])
    assert f"{stored['loss']:.4f}" in capsys.readouterr().out


def test_a_finished_sweep_is_not_run_again(capsys):
    before = {file: file.read_bytes() for file in Path("sweep").glob("*/metrics.jsonl")}
    settings = "model=../format_1/model device=cpu dtype=fp32 global_batch_size=4 optimizer.eps=1e-4 dataset_val=0.15"
    settings += " dataset=../format_1/chats.jsonl lora.rank=2 lora.merge=false max_steps=2 val_answers=0"
    recipe = "recipes/full_finetune_single_device.py"
    main(["sweep", recipe, *settings.split(), "optimizer.lr=1e-3,1e-2", "output_dir=sweep"])
    assert len(before) == 2
    assert before == {file: file.read_bytes() for file in before}
    assert "optimizer.lr=1e-2" in capsys.readouterr().out
