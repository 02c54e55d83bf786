"""Prints the planner's computed tokens and attention memory for one Trn2 core, for each packing and kernel.

python scripts/benchmarks/static_attention.py NAME=FILE ...
"""

import sys

from torchtune_neuron.backends import backend_for
from torchtune_neuron.config import DistributedConfig, DPOConfig, load_config
from torchtune_neuron.job.job import prepare
from torchtune_neuron.planning.planner import plan_ahead
from torchtune_neuron.utils.console import quiet

WAYS = {
    "none": ["packing=none"],
    "dense mask": ["packing=tree"],
    **{f"flash, {calls}": ["packing=tree", f"hardware.flash_calls={calls}"] for calls in (1, 2, 3)},
}
JOB = [
    "model=HuggingFaceTB/SmolLM2-135M-Instruct",
    "hardware=trainium2",
    "global_batch_size=64",
    "tokens_per_pass=4096",
]


def cell(file: str, settings: list[str]) -> str:
    schema = DPOConfig if "preferences" in file else DistributedConfig
    prepared = prepare(load_config(schema, None, [*JOB, f"dataset={file}", *settings]), "mixed")
    plan = plan_ahead(prepared, backend_for("neuron"), 1, steps=64)
    inputs, heads = plan.memory_inputs, prepared.job.base.architecture.num_heads
    # A kernel keeps one fp32 number for each query and head, and a mask keeps every score.
    kept = inputs.tokens * heads * max(4, inputs.score_bytes)
    return f"{plan.tokens_computed / 1000:,.0f}; {kept / 2**20:,.2f}"


print("Thousands of tokens computed in an epoch; MiB that a layer keeps of a pass's scores")
print("| Data |", " | ".join(WAYS), "|")
for name, file in (word.split("=") for word in sys.argv[1:]):
    with quiet():
        print(f"| {name} |", " | ".join(cell(file, settings) for settings in WAYS.values()), "|")
