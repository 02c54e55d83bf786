"""Counts how evenly an epoch is split over 4 ranks, and how much of it is padding on Trainium. It needs no device.

python scripts/benchmarks/scheduling.py DATA_FOLDER
"""

import sys

import numpy as np
from common import SMOLLM

from torchtune_neuron.backends import backend_for
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.forest.passes import slots_needed
from torchtune_neuron.job.job import prepare
from torchtune_neuron.planning.planner import plan_ahead

RANKS = 4


def epoch(name: str, batch_size: int, setting: str) -> None:
    overrides = [
        f"model={SMOLLM}",
        f"dataset={sys.argv[1]}/{name}_train.jsonl",
        f"global_batch_size={batch_size}",
        setting,
    ]
    job, data, batches = prepared = prepare(load_config(DistributedConfig, None, overrides), "mixed")
    packer = plan_ahead(prepared, backend_for(job.config.device), RANKS).packer
    loads, computed = [], 0
    for batch in batches:
        work = packer.pack(data.train.samples(batch.samples))
        lengths = [
            sum(len(sequence.inputs) for sample in samples for sequence in sample.sequences) for samples in work.passes
        ]
        useful = list(map(slots_needed, work.passes)) if packer.merges_prefixes else lengths
        loads.append([sum(useful[rank::RANKS]) for rank in range(RANKS)])
        computed += work.counts["tokens_computed"]
    excess = np.max(loads, 1).sum() / np.mean(loads, 1).sum() - 1
    print(
        f"{name}, {batch_size} samples per step, {setting}, packing={packer.packing}: each step's busiest rank has "
        f"{excess:.1%} more tokens than the mean; {1 - np.sum(loads) / computed:.2%} of computed tokens are padding"
    )


if __name__ == "__main__":
    epoch("banking77", 64, "hardware=cpu")
    epoch("gsm8k", 64, "hardware=cpu")
    epoch("gsm8k", 128, "hardware=trn2.3xlarge")
