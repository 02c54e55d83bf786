"""Measures how fast streaming starts and how much memory it takes, on a large file made by repeating a small one.

python scripts/benchmarks/streaming.py MODEL DATA.jsonl GIGABYTES
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from torchtune_neuron.config import Config, load_config
from torchtune_neuron.job.job import prepare

model, content = sys.argv[1], Path(sys.argv[2]).read_bytes()
with tempfile.TemporaryDirectory() as folder:
    with (file := Path(folder, "large.jsonl")).open("wb") as large:
        for _ in range(int(float(sys.argv[3]) * 1e9 / len(content)) + 1):
            large.write(content)
    settings = [f"model={model}", f"dataset={file}", "dataset.streaming=true", "max_steps=2000", "global_batch_size=64"]
    start = time.perf_counter()
    batches = prepare(load_config(Config, None, settings)).batches
    for step in (1, 500, 1000, 2000):
        batches.batch(step)
        size = psutil.Process().memory_info().rss / 2**30
        print(f"The samples of step {step:,} after {time.perf_counter() - start:.1f} s, in {size:.2f} GiB")
    place, start = batches.place(2000), time.perf_counter()
    batches.seek(2000, place)
    batches.batch(2001)
    print(f"A resume after step 2,000: {time.perf_counter() - start:.1f} s")
