"""The memory estimate of jobs with a teacher, a generation cache or a reward model, against torch's memory tracker."""

import json
import random
import re
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.support import tiny
from tests.support.fake_cluster import Tracker, first_rank, token_rows, weightless_model
from tests.support.running import ROOT, overrides, train
from torchtune_neuron.cli import main
from torchtune_neuron.config import DistillConfig

GIB = 2**30
long = pytest.mark.long
STUDENT, TEACHER = "qwen2_5.qwen2_5_0_5b", "qwen2_5.qwen2_5_7b_instruct"


def planned(capsys, settings):
    capsys.readouterr()
    main(["plan", "--json", *overrides(settings)])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("ranks", "length", "settings"),
    [
        (1, 2048, {}),  # many chunks, of which only one may be in memory
        (1, 16_384, {"lora": True, "activation_checkpointing": True}),  # the teacher's forward is the peak
        pytest.param(1, 512, {"lora": True, "device": "cpu", "dtype": "fp32"}, marks=long),
        pytest.param(4, 512, {}, marks=long),
    ],
    ids=str,
)
def test_a_teacher_is_counted(tmp_path, ranks, length, settings):
    job = {
        "model": weightless_model(tmp_path / "student", STUDENT, num_hidden_layers=2),
        "distill": weightless_model(tmp_path / "teacher", TEACHER, num_hidden_layers=2),
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", labelled_rows(4 * ranks, length)),
    }
    job |= {"device": "cuda", "dtype": "bf16", "global_batch_size": 4 * ranks, "tokens_per_pass": 4 * length}
    with first_rank(tmp_path / "run", ranks, schema=DistillConfig, **job | settings) as rank:
        loss = runpy.run_path(ROOT / "recipes/distill.py")["distillation_loss"]
        rank.objective = partial(loss, teacher=rank.frozen_models[0], config=rank.run.config)
        peak, plan = rank.peak_memory(), rank.run.plan.memory.peak
    print(f"{peak / GIB:.2f} GiB counted, {plan / GIB:.2f} planned", rank.run.plan.memory.parts)
    assert plan == pytest.approx(peak, rel=0.1)


def labelled_rows(count, length):
    """Returns rows that share no prefix, and train on at most their last 2,000 tokens."""
    draw, trained = random.Random(0), min(length, 2000)
    rows = ([index, *draw.choices(range(300), k=length)] for index in range(count))
    return [{"input_ids": ids, "labels": [-100] * (len(ids) - trained) + ids[-trained:]} for ids in rows]


@pytest.mark.parametrize("largest_part", ["logits", "cache", "reward model"])
def test_a_whole_run_that_samples_is_counted(model_of, tmp_path, capsys, largest_part):
    def student(**sizes):
        folder = tiny.write_model(tmp_path / "student", "llama", **sizes)
        (folder / "generation_config.json").write_text("{}")
        return folder

    job, words = (
        {"global_batch_size": 16, "max_steps": 1},
        {"logits": 4, "cache": 40, "reward model": 130}[largest_part],
    )
    job["dataset"] = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"text": f"{n:02} " + "red cat " * words} for n in range(16)]
    )
    section = {"on_policy": True, "max_new_tokens": 16}
    if largest_part == "logits":
        job |= {"model": student(vocab_size=80_000), "distill": section | {"teacher": str(model_of(vocab_size=80_000))}}
    elif largest_part == "cache":
        job |= {"model": student(head_dim=64, num_key_value_heads=4), "distill": section | {"teacher": str(model_of())}}
        job |= {"tokens_per_pass": 200, "lora.rank": 1}
    else:
        judge = tiny.write_model(tmp_path / "base", "llama", hidden_size=256, intermediate_size=1024)
        pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pair_rows(2))
        train(tmp_path / "judge", "reward_model", model=judge, dataset=pairs)
        job |= {
            "model": student(),
            "grpo": {"rewards": f"model:{tmp_path}/judge", "group_size": 4, "max_new_tokens": 8},
        }
    plan = planned(capsys, job)
    with Tracker() as tracker:
        train(tmp_path / "run", "grpo" if "grpo" in job else "distill", **job)
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    print(f"{peak:,} bytes counted, {plan['peak_memory']:,} planned")
    assert plan["peak_memory"] == pytest.approx(peak, rel=0.1)


@long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_whole_process_stays_near_the_plan_in_distillation(model_of, tmp_path, capsys):
    model, rows = model_of(vocab_size=49_152), token_rows(tmp_path / "rows.jsonl", 8, 500)
    job = {"model": model, "distill": model, "dataset": rows, "global_batch_size": 4}
    # A child's `ru_maxrss` starts at its parent's, which VmHWM does not.
    code = (
        "import sys; from torchtune_neuron.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    )
    words = ["run", "distill", *overrides(job | {"output_dir": tmp_path / "run"})]
    status = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True).stdout
    peak, plan = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]), planned(capsys, job)["process_memory"]
    print(f"{peak / GIB:.2f} GiB counted, {plan / GIB:.2f} planned")
    assert peak < 1.25 * plan
