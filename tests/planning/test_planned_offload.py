"""What the planner says about `parallel.cpu_offload`, against full-size steps on a simulated 24 GB card."""

import re
from unittest import mock

import pytest

from tests.planning.test_planner import GIB, LLAMA, plan_of
from tests.support import simulated_gpu
from tests.support.fake_cluster import first_rank, first_run, token_rows, weightless_model
from tests.support.running import SINGLE
from tests.support.simulated_gpu.offloading import copied_bytes, count_offloaded_run
from tests.support.stand_ins import CUDAOnCPU
from torchtune_neuron import UserError
from torchtune_neuron.backends import CPU
from torchtune_neuron.planning.costs.memory import with_sampling
from torchtune_neuron.planning.planner import DoesNotFitError
from torchtune_neuron.utils.pinned import pinned_bytes

long = pytest.mark.long
DENSE, SPARSE = "qwen3.qwen3_8b_instruct", "qwen3_5.qwen3_5_35b_a3b"
EAGER = ["compile=false", "packing=none", "tokens_per_pass=1024", "activation_checkpointing=true"]
OFFLOADED = {"parallel.cpu_offload": True}


@pytest.fixture
def job_of(tmp_path):
    def job(builder, ranks=1, **changes):
        model = weightless_model(tmp_path / "model", builder, **changes)
        rows = token_rows(tmp_path / "rows.jsonl", 8 * ranks, 512)
        return {"model": model, "dataset": rows, "device": "cuda", "dtype": "bf16", "global_batch_size": 4 * ranks}

    return job


@pytest.mark.skipif(not simulated_gpu.is_possible(), reason=simulated_gpu.NEEDS)
@pytest.mark.parametrize(
    ("builder", "layers", "rows", "length", "settings"),
    [
        pytest.param(DENSE, 36, 16, 2048, ["--config", "qwen3_8b"], marks=long),
        pytest.param(SPARSE, 40, 8, 2048, ["--config", "qwen3_5_35b_a3b_qlora"], marks=long),
        pytest.param("qwen3.qwen3_4b_base", 8, 8, 256, EAGER, marks=long),
        (DENSE, 8, 8, 256, EAGER),
    ],
    ids=str,
)
def test_the_plan_has_the_counted_peak_copies_and_host_memory(tmp_path, builder, layers, rows, length, settings):
    model = weightless_model(tmp_path / "model", builder, num_hidden_layers=layers)
    data = token_rows(tmp_path / "rows.jsonl", rows, length - 1)
    job = [SINGLE, *settings, f"model={model}", f"dataset={data}", f"global_batch_size={rows}"]
    counts, on_host = simulated_gpu.with_shapes("l4", count_offloaded_run, [*job, f"output_dir={tmp_path}/run"])
    (step,), plan = counts.steps, counts.plan
    counted = {
        "peak_memory": step.peak,
        "copied_per_pass": copied_bytes(step) / len(step.slots),
        "host_memory": on_host,
    }
    print(
        step.slots,
        {name: f"{size / GIB:.2f} counted, {plan[name] / GIB:.2f} planned" for name, size in counted.items()},
    )
    assert step.peak <= plan["memory_available"]
    assert 0.95 * step.peak < plan["peak_memory"] < 1.15 * step.peak  # it is mostly activations, the uncertain part
    for name in ("copied_per_pass", "host_memory"):
        assert plan[name] == pytest.approx(counted[name], rel=0.03), name


@pytest.mark.parametrize(("builder", "settings"), [(DENSE, {}), (SPARSE, {"lora.quantize_base": True})], ids=str)
def test_a_24_gb_card_needs_the_key_and_is_offered_it(job_of, builder, settings):
    job = job_of(builder) | settings | {"hardware": "l4", "tokens_per_pass": 4096, "global_batch_size": 8}
    with pytest.raises(DoesNotFitError, match=r"\n  parallel.cpu_offload=true \(.*GiB, and .* GiB on the host\)"):
        plan_of(**job)
    plan = plan_of(**job | OFFLOADED)
    assert plan.memory.peak < 21 * GIB
    assert with_sampling(plan.memory_inputs).fits(plan.budget) == (builder == DENSE)  # the whole model, to generate
    assert f"; {plan.host_memory / GIB:.1f} GiB of weights, gradients and optimizer state" in plan.summary[2]


def test_a_slower_link_makes_the_planned_run_longer(job_of):
    job = job_of(DENSE) | OFFLOADED | {"hardware": "rtx4090"}
    fast, slow = (plan_of(**job, hardware__host_gb_per_s=speed) for speed in (25, 2))
    assert slow.seconds == pytest.approx(slow.steps * slow.passes * slow.copied / 2e9, rel=0.3)
    assert slow.seconds > 2 * fast.seconds
    assert f"in {slow.copied / 2e9:.1f} s at 2 GB/s" in "\n".join(slow.summary)


def test_sharded_offloading_counts_each_pinned_shard_as_a_power_of_two(job_of, tmp_path):
    job = job_of("qwen2_5.qwen2_5_14b_instruct", 4, num_hidden_layers=6) | OFFLOADED
    unpinned = mock.patch.object(CUDAOnCPU, "offloads_well", False)  # fake tensors cannot be pinned
    with unpinned, first_rank(tmp_path / "run", 4, **job, hardware__host_memory_gib=100) as rank:
        shards = [weight.to_local().nbytes for weight in rank.model.parameters()]
        needed = 2 * sum(map(pinned_bytes, shards)) + 2 * sum(shards)  # only the optimizer's state is not pinned
        assert needed > 1.1 * 4 * sum(shards)
        assert rank.run.plan.host_memory == pytest.approx(needed, rel=0.03)


def test_a_run_refuses_a_small_host_with_changes_that_fit(job_of, tmp_path):
    job = job_of(DENSE) | OFFLOADED | {"hardware": "l4"}
    with mock.patch.object(CPU, "memory", lambda backend: 60 * GIB):
        refused = pytest.raises(
            UserError, match=r"offloads 6\d\.\d GiB .* the host has only 57\.0 GiB .* after 3\.0 GiB"
        )
        with refused as refusal, first_run(tmp_path / "refused", **job):
            pass
        assert not (tmp_path / "refused").exists()
        offers = re.findall(r"\n  (\S+=.*) \(", str(refusal.value))
        assert "optimizer.state_bits=8" in offers
        for number, offer in enumerate([*offers, "hardware.host_memory_gib=70"]):
            with first_run(tmp_path / str(number), **job | dict(change.split("=") for change in offer.split())) as run:
                assert run.plan.host_memory


def test_a_plan_is_refused_only_for_a_host_that_the_config_describes(job_of):
    job = job_of(LLAMA) | {"hardware": "h100", "activation_offloading": True}
    with mock.patch.object(CPU, "memory", lambda backend: 1):
        assert plan_of(**job).host_memory
    with pytest.raises(DoesNotFitError, match="lower tokens_per_pass"):
        plan_of(**job, hardware__host_memory_gib=0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.in_backward": True, "clip_grad_norm": None}, "Remove optimizer.in_backward"),
        ({"device": "neuron"}, "on one device is for GPUs"),
    ],
    ids=str,
)
def test_what_cannot_be_offloaded_is_refused(job_of, settings, message):
    with pytest.raises(UserError, match=message):
        plan_of(**job_of(LLAMA) | OFFLOADED | settings)
