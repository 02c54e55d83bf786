"""The tutorial and the notebook, as they are written. Without --long, a tiny model replaces theirs."""

import json
import re
import runpy
import shlex
import shutil

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import tiny
from tests.support.running import ROOT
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
    assert printed["run"].count("optimizer.lr=") == printed["run"].count("optimizer.lr=0.0003") == 1
    assert printed["run"].count("(expected '") == 3
    assert "macro f1" in printed["eval"]
    assert "Name the team" in (tmp_path / "ollama/Modelfile").read_text()
    assert "): optimizer.lr=3e-4" in printed["sweep"]
    assert "exact match on tickets.xlsx" in printed["compare"]
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    scores = json.loads((tmp_path / "runs/tickets/scores.json").read_text())["scores"]
    exact_match = scores[f"{tmp_path.resolve() / 'tickets.xlsx'} dataset.sheet=Test"]["exact_match"]
    if model == tiny.SMOLLM:
        assert exact_match > 0.8


def test_the_notebook(model, tmp_path):
    shutil.copy(ROOT / "examples/make_tickets.py", tmp_path)
    notebook = nbformat.reads((ROOT / "examples/tickets.ipynb").read_text().replace(tiny.SMOLLM, model), 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert (
        sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())) >= 1
    )
    assert "'macro_f1'" in str(notebook.cells[5].outputs)
    assert (tmp_path / "ollama/tickets.gguf").read_bytes().startswith(b"GGUF")
