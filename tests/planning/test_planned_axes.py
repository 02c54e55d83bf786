"""The planner with pipeline, context and expert parallelism: its memory estimates, choices and refusals."""

import json
import tracemalloc

import pytest

from tests.support.fake_cluster import first_rank, token_rows, weightless_model
from tests.support.running import overrides
from torchtune_neuron.cli import main
from torchtune_neuron.planning.costs.memory import estimate_stage

GIB = 2**30
LLAMA, GEMMA, EXPERTS = "llama3_1.llama3_1_8b", "gemma.gemma_2b", "qwen3_5.qwen3_5_35b_a3b"
RECOMPUTED, ZERO_3 = {"activation_checkpointing": True}, {"parallel.reshard_after_forward": True}
SELECTIVE = {"activation_checkpointing": "selective"}
UNUSUAL = dict.fromkeys(("dtype", "global_batch_size", "optimizer.lr", "optimizer.eps"), ...)


def planned_and_measured(rank):
    plan = rank.run.plan
    stage = getattr(rank.run.runtime.placement, "stage", None)
    planned = estimate_stage(plan.memory_inputs if stage is None else plan.memory_inputs.of_stage(stage))
    peak = rank.peak_memory()
    print(f"{plan.mesh}, stage {stage}: {peak / GIB:.2f} GiB measured, {planned.peak / GIB:.2f} planned", planned.parts)
    return planned.peak, peak


@pytest.mark.parametrize(
    ("builder", "ranks", "rank", "settings"),
    [
        (LLAMA, 4, 0, {"parallel.pipeline": 2}),
        (LLAMA, 4, 3, {"parallel.pipeline": 2} | ZERO_3 | RECOMPUTED),
        (GEMMA, 3, 1, {"parallel.pipeline": 3, "lora": True}),
        (LLAMA, 4, 0, {"parallel.context": 4, "tokens_per_pass": 8192} | ZERO_3),
        (LLAMA, 8, 0, {"parallel.context": 8, "tokens_per_pass": 65_536, "global_batch_size": 64} | SELECTIVE),
        (EXPERTS, 8, 0, {"parallel.expert": 4} | ZERO_3 | RECOMPUTED),
    ],
    ids=str,
)
def test_the_estimate_is_within_10_percent(tmp_path, builder, ranks, rank, settings):
    job = {
        "model": weightless_model(tmp_path / "model", builder, num_hidden_layers=6),
        "dataset": token_rows(tmp_path / "rows.jsonl", 64, 1024),
        "global_batch_size": 16,
        "tokens_per_pass": 2048 if ranks == 4 else 4096,
    }
    job |= {"device": "cuda", "dtype": "bf16", "activation_checkpointing": False} | settings
    with first_rank(tmp_path / "run", ranks, rank=rank, **job) as found:
        planned, measured = planned_and_measured(found)
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "builder", "ranks", "rank", "rows", "slots"),
    [
        ("llama3_3_70b_32_h100", "llama3_3.llama3_3_70b", 32, 0, 40, 4095),
        ("llama3_3_70b_32_h100", "llama3_3.llama3_3_70b", 32, 31, 16, 4095),
        ("llama3_1_8b_128k_8_h100", LLAMA, 8, 0, 1, 131_071),
        ("qwen3_5_122b_a10b_64_h100", "qwen3_5.qwen3_5_122b_a10b", 64, 0, 512, 511),
    ],
)
def test_the_large_ready_configs_fit_as_planned(tmp_path, config, builder, ranks, rank, rows, slots):
    job = {
        "model": weightless_model(tmp_path / "model", builder),
        "dataset": token_rows(tmp_path / "r.jsonl", rows, slots),
    }
    with first_rank(tmp_path / "run", ranks, rank=rank, file=config, device="cuda", **UNUSUAL, **job) as found:
        planned, measured = planned_and_measured(found)
    assert planned == pytest.approx(measured, rel=0.1)
    assert measured < 78 * GIB


def layout_of(capsys, *words):
    main(["plan", "--json", *words])
    return {axis: degree for axis, degree in json.loads(capsys.readouterr().out)["layout"].items() if degree > 1}


def test_auto_uses_another_axis_where_that_is_faster(tmp_path, capsys):
    def chosen(builder, rows, slots, **settings):
        job = {
            "model": weightless_model(tmp_path / "m", builder),
            "dataset": token_rows(tmp_path / "r.jsonl", rows, slots),
        }
        job |= {"hardware": "h100", "hardware.devices": 8, "device": "cuda", "dtype": "bf16", "global_batch_size": rows}
        return layout_of(capsys, *overrides(job | settings))

    assert chosen(LLAMA, 64, 2047) == {"shard": 8}
    assert chosen(LLAMA, 1, 65_535) == {"context": 8}
    assert "expert" in chosen(EXPERTS, 64, 2047, hardware__nodes=4)
    assert "pipeline" in chosen(LLAMA, 128, 1023, hardware__nodes=2, hardware__network_gb_per_s=0.2)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"parallel.pipeline": 4}, "more stages than the model's 2 layers"),
        ("gemma4", {"parallel.pipeline": 2}, "cannot split a model whose layers share keys"),
        ("llama", {"parallel.context": 8}, "must divide their number, 4"),
        ("llama", {"parallel.expert": 2}, "this model has none"),
        ("mixtral", {"parallel.expert": 2}, "must divide the model's 5 experts"),
        ("mixtral", {"parallel.expert": 5}, "must divide shard x context, which is 8"),
        ("llama", {"parallel.pipeline": 3}, "do not multiply to the 8 devices"),
        ("llama", {"parallel.context": 2, "device": "neuron"}, "not known to work"),
        ("llama", {"parallel.pipeline": 2, "optimizer": {"_component_": "torch.optim.Adafactor"}}, "cannot shard it"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(model_of, chats, capsys, family, settings, message):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *overrides({"model": model_of(family), "dataset": chats, "hardware.devices": 8} | settings)])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("short", "settings"),
    [
        (1280, {}),
        (1280, {"packing": "none", "window": 64}),
        pytest.param(4096, {}, marks=pytest.mark.long),
        pytest.param(4096, {"packing": "none", "window": 64}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_memory_grows_linearly_with_sequence_length(model_of, tmp_path, short, settings):
    sizes = {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 50_000,
    }
    model, peaks = model_of("mistral", sliding_window=settings.get("window"), **sizes), []
    for slots in (short, 10 * short):
        job = {"model": model, "dataset": token_rows(tmp_path / f"{slots}.jsonl", 1, slots)}
        with first_rank(tmp_path / str(slots), fake=False, packing=settings.get("packing", "tree"), **job) as rank:
            tracemalloc.start()
            list(type(rank.run.runtime).forests(rank.run.runtime, rank._batch))
            on_host = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            peaks.append((rank.peak_memory(), on_host))
    print(peaks)
    assert all(long < 11 * brief for brief, long in zip(*peaks, strict=True))
