"""Layouts too large for a test machine, run as their first rank in a fake process group."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode

from tests.support import tiny
from tests.support.fake_cluster import first_rank, first_run, token_rows, weightless_model
from tests.support.running import environment
from torchtune_neuron.config import DistillConfig

UNUSUAL = dict.fromkeys(("device", "dtype", "global_batch_size", "optimizer.lr", "optimizer.eps"), ...)


@pytest.mark.parametrize("settings", [{}, {"parallel.fuse": True}, {"lora": True}], ids=str)
def test_a_layer_needs_no_more_collectives_than_megatrons_scheme(tmp_path, settings):
    """Each half of a layer gathers its input and scatters its output, in forward and again in backward."""

    def collectives(layers):
        model = weightless_model(tmp_path / "model", "llama3_2.llama3_2_1b", num_hidden_layers=layers)
        job = {"model": model, "dataset": token_rows(tmp_path / "rows.jsonl", 4, 64), "parallel.tensor": 4}
        with first_rank(tmp_path / f"run {layers}", 4, device="cuda", **job, **settings) as rank:
            rank.step(counter := CommDebugMode())
        return {str(op).rpartition(".")[2]: count for op, count in counter.get_comm_counts().items()}

    one, two = collectives(1), collectives(2)
    added = {name: count - one.get(name, 0) for name, count in two.items() if count != one.get(name, 0)}
    # The all-reduces are for the gradients of replicated weights, not for activations: two norms, or seven adapters.
    assert added == {
        "all_gather_into_tensor": 4,
        "reduce_scatter_tensor": 4,
        "all_reduce": 7 if "lora" in settings else 2,
    }


def test_llama_3_70b_takes_a_step_at_tensor_4_by_shard_16(tmp_path):
    job = {
        "model": weightless_model(tmp_path / "model", "llama3.llama3_70b"),
        "dataset": token_rows(tmp_path / "rows.jsonl", 16, 512),
        "hardware": "h100",
        "device": "cuda",
        "dtype": "bf16",
        "global_batch_size": 16,
        "parallel.tensor": 4,
    }
    with first_rank(tmp_path / "run", 64, **job) as rank:
        assert rank.run.plan.mesh == (1, 16, 4, 1, 1, 1)
        assert rank.step().results.shape == (2,)
        held = sum(parameter.to_local().numel() for parameter in rank.model.parameters())
    assert held == pytest.approx(70_553_706_496 / 64, rel=1e-3)


def test_the_dolly_config_takes_a_step_on_32_cores(tmp_path):
    row = {"instruction": "red green " * 40, "context": "", "response": "cat dog " * 40, "category": "open_qa"}
    job = {
        "model": weightless_model(tmp_path / "model", "llama3_2.llama3_2_3b"),
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", [row | {"context": str(n)} for n in range(40)]),
    }
    with first_rank(tmp_path / "run", 32, file="llama3_2_3b_dolly_trn2", **UNUSUAL, **job) as rank:
        assert (rank.run.plan.mesh[:3], rank.run.config.device) == ((1, 4, 8), "neuron")
        assert rank.run.plan.packer.shape.slots % 512 == 0
        assert rank.step().results.shape == (2,)


LOADING = """
import resource, sys, psutil
from tests.support.fake_cluster import first_run
with first_run(sys.argv[1], 8, model=sys.argv[2], dataset=sys.argv[3]) as run:
    from torchtune_neuron.parallel import fsdp
    import torch._dynamo
    before = psutil.Process().memory_info().rss
    model = run.build_model()
    run.place(model)
    run.load_weights(model)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) - before)
"""


def test_a_rank_holds_only_its_shard_while_it_loads(chats, tmp_path):
    """It asks the operating system, since torch's tracker does not see what safetensors allocates."""
    model = tiny.write_model(tmp_path / "model", "llama", hidden_size=512, intermediate_size=4096, num_hidden_layers=12)
    size = (model / "model.safetensors").stat().st_size
    # A child's peak memory starts at its parent's size, so a small relay process starts the measured one.
    relay = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"]
    command = [*relay, sys.executable, "-c", LOADING, tmp_path / "run", model, chats]
    growth = int(subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment()).stdout)
    assert size / 8 < growth < size / 2


def test_a_teacher_is_resharded_though_its_student_stays_gathered(model_of, chats, tmp_path):
    job = {"model": model_of(), "dataset": chats, "distill": model_of(seed=1), "parallel.reshard_after_forward": False}
    with first_run(tmp_path, 4, schema=DistillConfig, **job) as run:
        teacher = run.load_teacher()
        teacher(next(run.runtime.forests(run.training_batch(run.batches.batch(1).samples))))
        assert {type(parameter) for parameter in teacher.layers.parameters()} == {DTensor}


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_pipeline_connects_to_each_neighbour_before_any_send_is_pending(model_of, chats, tmp_path, stage):
    """NCCL blocks the host at the first transfer on a line, which gloo does not. So this checks the order of calls."""
    lines, pending, late = set(), [], []

    def transfer(tensor, peer, group):
        if pending and (group, peer) not in lines:
            late.append(peer)
        lines.add((group, peer))

    def isend(*arguments):
        transfer(*arguments)
        pending.append(arguments)
        return SimpleNamespace(wait=pending.pop)

    job = {"model": model_of("llama", num_hidden_layers=3), "dataset": chats, "tokens_per_pass": 1}
    transfers = {"isend": isend, "recv": transfer}
    with first_rank(tmp_path, 3, rank=stage, fake=False, transfers=transfers, parallel__pipeline=3, **job) as rank:
        rank.step()
    assert len(lines) == (4 if stage == 1 else 2)
    assert not late
