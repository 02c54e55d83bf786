"""Recipes, configs and checkpoints as a release wrote them. Never change the files under `format_1/`.

Its recipes are those of aebd79e. That commit ran each on the model and the generated rows there, and wrote `outputs/`.
"""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.running import column, command, environment, metrics
from torchtune_neuron.cli import main

RELEASED = Path(__file__).with_name("format_1")
RECIPES = ["full_finetune_single_device", "full_finetune_distributed", "dpo", "distill"]


def arguments(recipe, run, output):
    return ["run", f"recipes/{recipe}.py", "--config", f"outputs/{run}/config.yaml", f"output_dir={output}"]


def assert_same_metrics(output, run):
    ours, theirs = metrics(output), metrics(RELEASED / "outputs" / run)
    for name in theirs[-1].keys() - {"seconds", "peak_memory", "tokens_computed"}:
        assert column(ours, name) == pytest.approx(column(theirs, name), rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_released_recipe_and_config_give_the_released_losses(tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(RELEASED)
    main(arguments(recipe, recipe, tmp_path))
    assert_same_metrics(tmp_path, recipe)


@pytest.mark.skipif(not os.environ.get("XLA_PYTHON"), reason="XLA_PYTHON is not set")
def test_so_does_the_xla_recipe(tmp_path):
    words = command(*arguments("full_finetune_xla", "full_finetune_distributed", tmp_path), "device=xla")[1:]
    variables = environment(PJRT_DEVICE="CPU", XLA_FLAGS="--xla_backend_optimization_level=0")
    subprocess.run([os.environ["XLA_PYTHON"], *words], cwd=RELEASED, env=variables, check=True, timeout=400)
    assert_same_metrics(tmp_path, "full_finetune_distributed")


@pytest.mark.parametrize("recipe", ["full_finetune_single_device", "dpo"])
def test_a_released_checkpoint_resumes(tmp_path, monkeypatch, capsys, recipe):
    monkeypatch.chdir(RELEASED)
    main([*arguments(recipe, recipe, tmp_path), f"resume_from_checkpoint=outputs/{recipe}/step_2"])
    assert_same_metrics(tmp_path, recipe)
    log = capsys.readouterr().err
    assert "Resuming from" in log
    assert "warning" not in log
