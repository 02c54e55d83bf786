"""`scripts/gpu`, rehearsed on the simulated GPU with only the packages of a bare GPU machine."""

import json
import os
import subprocess
import sys

import pytest

from scripts.gpu_checks.parts import PARTS
from tests.support import simulated_gpu
from tests.support.running import ROOT
from torchtune_neuron.utils.compiling import PLAIN_KERNELS

simulated = pytest.mark.skipif(not simulated_gpu.is_possible(), reason=simulated_gpu.NEEDS)


def rehearse(folder, *arguments, **variables):
    command = [ROOT / "scripts/gpu", "--simulate=h100", f"--output={folder}", *arguments]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHON": sys.executable} | variables)
    results = json.loads((folder / "results.json").read_text())
    return done.returncode, {name: result["status"] for name, result in results.items()}


def test_every_recipe_for_a_gpu_has_a_check():
    recipes = {file.stem for file in (ROOT / "recipes").glob("*.py")} - {"full_finetune_xla"}
    assert {check.name for check in PARTS["recipes"].checks} == recipes


@simulated
def test_a_part_stops_at_its_limit_and_continues_when_it_is_run_again(tmp_path):
    status, checks = rehearse(tmp_path, "recipes", "--seconds=0.2")
    assert (status, set(checks.values())) == (1, {"out of time"})
    status, checks = rehearse(tmp_path, "recipes:dpo", **{PLAIN_KERNELS: "1"})
    assert (status, checks["recipes:dpo"], checks["recipes:kto"]) == (0, "ok", "out of time")
    assert "No module named 'matplotlib'" in (tmp_path / "recipes-dpo.log").read_text()
    assert "| dpo | ok |" in (tmp_path / "report.md").read_text()
    assert rehearse(tmp_path, "recipes:dpo", "--seconds=0") == (0, checks)


@simulated
@pytest.mark.long
@pytest.mark.parametrize("part", PARTS)
def test_each_part_passes(tmp_path, part):
    status, checks = rehearse(tmp_path, part, "--seconds=3000")
    assert status == 0, (tmp_path / "report.md").read_text()
    assert len(checks) == len(PARTS[part].checks)
