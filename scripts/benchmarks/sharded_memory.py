"""Measures each rank's peak private memory while a Gemma-2B-shaped checkpoint is loaded and saved. Linux only.

    torchrun --standalone --nproc_per_node 4 scripts/benchmarks/sharded_memory.py SCRATCH_FOLDER

It fails if a rank uses more than the sum of its shard, the largest tensor and 1 GiB.
"""

import json
import re
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch.distributed as dist
from common import write_random_model

from torchtune_neuron.checkpoint.weight_map import WeightMap
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.training import Run

GIB = 2**30


def private_bytes() -> int:
    """Excludes memory-mapped files, because ranks share them and the system can evict them."""
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_during(action: Callable[[], None]) -> int:
    seen, done = [private_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(private_bytes())

    threading.Thread(target=watch).start()
    try:
        action()
    finally:
        done.set()
    return max(*seen, private_bytes())


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        with ProcessPoolExecutor(1, get_context("spawn")) as apart:  # so that its memory does not count
            apart.submit(write_random_model, folder / "model", "gemma.gemma_2b").result()
        (folder / "rows.jsonl").write_text(json.dumps({"input_ids": [2, 3, 4]}))
    dist.barrier()
    settings = {"model": folder / "model", "dataset": folder / "rows.jsonl", "output_dir": folder / "run"}
    settings |= {"dtype": "bf16", "device": "cpu", "hardware.memory_gib": 1000}  # it takes no step
    with Run(load_config(DistributedConfig, None, [f"{key}={value}" for key, value in settings.items()])) as run:
        model, start = run.build_model(), time.perf_counter()
        largest = max(parameter.numel() * parameter.itemsize for parameter in model.parameters())
        loading = peak_during(lambda: (run.place(model), run.load_weights(model))[1])
        shards, file = dict(run.runtime.placement.held(model)), folder / "run/model.safetensors"
        saving = peak_during(lambda: WeightMap(model).save(file, shards, None, is_main=run.group.is_main))
    shard = sum(held.values.numel() * held.values.itemsize for held in shards.values())
    allowed = shard + largest + GIB
    print(
        f"rank {dist.get_rank()}: shard {shard / GIB:.2f} GiB; peak {loading / GIB:.2f} GiB loading and "
        f"{saving / GIB:.2f} GiB saving, of {allowed / GIB:.2f} GiB allowed; {time.perf_counter() - start:.0f} s"
    )
    dist.barrier()
    sys.exit(max(loading, saving) > allowed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
