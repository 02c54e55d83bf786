"""A compiled step on the oldest torch that we allow, which the environment of XLA_PYTHON has."""

import json
import os
import subprocess

import pytest

from tests.support import tiny
from tests.support.running import ROOT, environment

PYTHON = os.environ.get("XLA_PYTHON")
STEPS = """
import json, sys
from functools import partial

import torch
from torchtune_neuron import Engine

# Generating C++ would take minutes. With `fullgraph`, a part that Dynamo cannot trace is an error.
torch.compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
rows, results = json.loads(sys.argv[2]), []
for compiles in (False, True):
    with Engine.open(sys.argv[1], device="cpu", dtype="fp32", compile=compiles, lora=sys.argv[3] == "True") as engine:
        engine.forward_backward(engine.tokenize(rows))
        results.append(engine.optim_step())
print(json.dumps([torch.__version__, torch._dynamo.utils.counters["stats"]["unique_graphs"], *results]))
"""


@pytest.mark.skipif(not PYTHON, reason="XLA_PYTHON is not set")
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", True),
        *(pytest.param(each, False, marks=pytest.mark.long) for each in ("gemma4", "ministral3", "qwen3_5")),
    ],
)
def test_a_compiled_step_equals_a_plain_one(model_of, family, lora):
    command = [PYTHON, "-c", STEPS, model_of(family), json.dumps(tiny.chat_rows(2)), str(lora)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    version, graphs, plain, compiled = json.loads(done.stdout.splitlines()[-1])
    assert f'"torch>={".".join(version.split(".")[:2])}' in (ROOT / "pyproject.toml").read_text()
    assert graphs and compiled == pytest.approx(plain, rel=1e-4)
