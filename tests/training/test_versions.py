"""The package's version, and the record of versions in a run's folder."""

import json
import subprocess
import sys

import torch

from tests.support.running import environment, train
from torchtune_neuron import __version__


def recorded(folder):
    return [json.loads(line) for line in (folder / "versions.jsonl").read_text().splitlines()]


def test_the_command_prints_the_version_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torchtune_neuron", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), check=True)
    assert done.stdout == f"torchtune-neuron {__version__}\n"
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_resume_under_other_versions_adds_to_the_record(model_of, chats, tmp_path, monkeypatch):
    job = {"model": model_of(), "dataset": chats, "save_every_n_steps": 1, "keep_last_n": None}
    mirrored = job | {"remote_dir": tmp_path / "remote", "resume_from_checkpoint": True}
    first = {"step": 1, "torchtune_neuron": __version__, "torch": torch.__version__}
    for steps in (1, 2):
        train(tmp_path / "a", **mirrored, max_steps=steps)
        assert recorded(tmp_path / "a") == [first]

    monkeypatch.setattr("torchtune_neuron.training.run.__version__", "99")
    train(tmp_path / "another_machine", **mirrored, max_steps=3)
    expected = [first, first | {"step": 3, "torchtune_neuron": "99"}]
    assert recorded(tmp_path / "another_machine") == recorded(tmp_path / "remote") == expected

    train(tmp_path / "branch", **job, max_steps=2, resume_from_checkpoint=tmp_path / "a/step_1")
    assert recorded(tmp_path / "branch") == [first, first | {"step": 2, "torchtune_neuron": "99"}]
