"""Times one run of torchtune-neuron, with default settings."""

import os
import time
from pathlib import Path

from common import given_job, read_rows, report

from torchtune_neuron.training import Run, Step, launch, preference
from torchtune_neuron.training.recipe import find_recipe, load_recipe

job = given_job()
seen: dict[str, float] = {"reference": 0.0}
fill, passes, enter = preference._fill, Step.passes, Run.__enter__


def timed_fill(*arguments):
    start = time.perf_counter()
    fill(*arguments)
    seen["reference"] = time.perf_counter() - start


def first_step(step):
    if job.get("only_start"):
        report(start=time.time() - job["launched"])
        os._exit(0)
    return passes(step)


def noting_the_plan(run):
    seen["flops"] = enter(run).plan.flops / run.plan.steps
    return run


preference._fill, Step.passes, Run.__enter__ = timed_fill, first_step, noting_the_plan
recipe = "dpo" if job["method"] == "dpo" else "full_finetune_single_device"
settings = {
    "model": job["model"],
    "dataset": job["rows"],
    "output_dir": job["output"],
    "global_batch_size": job["batch"],
}
settings |= {"shuffle": False, "dtype": job["dtype"], "lora": job["method"] == "lora"}
launch(load_recipe(find_recipe(recipe)), [f"{key}={value}" for key, value in settings.items()])
lines = read_rows(Path(job["output"], "metrics.jsonl"))
report(
    seconds=[line["seconds"] + seen["reference"] / len(lines) for line in lines],
    samples=[line["samples"] for line in lines],
    grad_norms=[line["grad_norm"] for line in lines],
    device_memory=lines[-1]["peak_memory"],
    flops=seen["flops"],
    note="",
)
