"""The tutorials and the notebook, as they are written. Without --long, a tiny model replaces theirs."""

import json
import re
import runpy
import shlex
import shutil
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import tiny
from tests.support.manual import example
from tests.support.running import ROOT
from tests.support.vision_models import SMOLVLM, write_vision_model
from torchtune_neuron.cli import main


@pytest.fixture(params=["tiny", pytest.param(tiny.SMOLLM, marks=[pytest.mark.long, pytest.mark.hub])])
def model(request, model_of):
    return str(model_of()) if request.param == "tiny" else request.param


def test_the_tutorial(model, tmp_path, monkeypatch, capsys, forked_children):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorial.md").read_text().replace(tiny.SMOLLM, model)
    (tmp_path / "tickets.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    printed = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *words = shlex.split(line)
        main(words) if program == "tune" else runpy.run_path(ROOT / words[0])
        printed[words[0]] = "".join(capsys.readouterr())
    assert re.search(r"\[\[(Billing|Shipping|Accounts|Engineering)<\|im_end\|>\]\]", printed["data"])
    assert printed["run"].count("optimizer.lr=") == 1
    assert printed["run"].count("(expected '") == 3
    assert "macro f1" in printed["eval"]
    assert "Name the team" in (tmp_path / "ollama/Modelfile").read_text()
    assert "): optimizer.lr=3e-4" in printed["sweep"]
    assert "exact match on tickets.xlsx" in printed["compare"]
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    scores = json.loads((tmp_path / "runs/tickets/scores.json").read_text())["scores"]
    exact_match = scores[f"{tmp_path.resolve() / 'tickets.xlsx'} dataset.sheet=Test"]["exact_match"]
    if model == tiny.SMOLLM:
        assert "optimizer.lr=0.0003" in printed["run"]
        assert exact_match > 0.8


def test_the_tutorial_on_images(tmp_path, monkeypatch, capsys):
    """The real model takes too long, so this one is tiny, and it gets fewer sheets."""
    monkeypatch.chdir(tmp_path)
    model = write_vision_model(tmp_path / "model", "idefics3")
    page = (ROOT / "docs/images_tutorial.md").read_text().replace(SMOLVLM, str(model))
    config = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "digits.yaml").write_text(config.replace("max_tokens: 64", "max_tokens: 4"))  # one of its tiles
    printed = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *words = shlex.split(line)
        monkeypatch.setattr(sys, "argv", [*words, "--train=6", "--test=2"])
        main(words) if program == "tune" else runpy.run_path(ROOT / words[0], run_name="__main__")
        printed[words[0]] = capsys.readouterr().out
    assert (tmp_path / "digits/test.jsonl").read_text().splitlines()[0] in page
    assert "256 x 256, seen as 16 x 16, 4 tokens" in printed["data"]
    assert "24 samples have 6 different images" in printed["data"]
    assert "exact match" in printed["eval"]
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert [(line["model"], line["expected"]) for line in answers[:4]] == [("base", digit) for digit in "6229"]
    from_python = runpy.run_path(str(example("ask.py", tmp_path, "images_tutorial")))["answers"]
    assert len(from_python) == 4
    assert printed["generate"] == from_python[0] + "\n"


def test_the_notebook(model, tmp_path):
    shutil.copy(ROOT / "examples/make_tickets.py", tmp_path)
    notebook = nbformat.reads((ROOT / "examples/tickets.ipynb").read_text().replace(tiny.SMOLLM, model), 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert (
        sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())) >= 1
    )
    assert "'macro_f1'" in str(notebook.cells[5].outputs)
    assert (tmp_path / "ollama/tickets.gguf").read_bytes().startswith(b"GGUF")
