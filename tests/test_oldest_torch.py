"""Training on the oldest supported torch, which is the one in XLA_PYTHON's environment."""

import json
import os
import subprocess

import pytest

from tests.support import tiny
from tests.support.running import ROOT, environment, overrides

PYTHON = os.environ.get("XLA_PYTHON")
STEPS = """
import json, sys

import torch
from torchtune_neuron import Engine
from torchtune_neuron.backends import Backend, cpu, gpu
from torchtune_neuron.utils.compiling import compiled

# The CPU traces the same functions as a GPU, but generates no code for them, which would take minutes.
for name in ("compile_half", "compile_by_rows", "tuned_classes", "vocabulary"):
    setattr(cpu.CPU, name, getattr(gpu.GPU, name))
cpu.CPU.attention = Backend.attention
cpu.CPU.compile = lambda self, function: compiled(function, dynamic=False, backend="aot_eager", fullgraph=True)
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
        *(pytest.param(family, False, marks=pytest.mark.long) for family in ("gemma4", "ministral3", "qwen3_5")),
    ],
)
def test_a_compiled_step_equals_a_plain_one(model_of, family, lora):
    command = [PYTHON, "-c", STEPS, model_of(family), json.dumps(tiny.chat_rows(2)), str(lora)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    version, graphs, plain, found = json.loads(done.stdout.splitlines()[-1])
    assert f'"torch>={".".join(version.split(".")[:2])}' in (ROOT / "pyproject.toml").read_text()
    assert graphs and found == pytest.approx(plain, rel=1e-4)


@pytest.mark.long
@pytest.mark.skipif(not PYTHON, reason="XLA_PYTHON is not set")
def test_qlora_under_fsdp_is_refused_with_the_version_that_it_needs(model_of, chats, tmp_path):
    settings = {"model": model_of(), "dataset": chats, "output_dir": tmp_path, "lora.quantize_base": True}
    command = [PYTHON, "-m", "torchtune_neuron", "run", "--nproc_per_node", "2", "full_finetune_distributed"]
    done = subprocess.run(
        [*command, *overrides(settings)], capture_output=True, text=True, env=environment(), timeout=400
    )
    assert done.returncode == 2, done.stderr[-4000:]
    assert "Upgrade torch to 2.13" in done.stderr
