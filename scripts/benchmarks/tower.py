"""Times SmolVLM-256M's frozen vision tower on one tile, beside transformers' and the rate of a large matmul.

python scripts/benchmarks/tower.py [fp32 | bf16]
"""

import sys
import time

import torch
import transformers

from torchtune_neuron.generation.loading import SavedModel

SMOLVLM, TILE, ROUNDS = "HuggingFaceTB/SmolVLM-256M-Instruct", (512, 512), 5


@torch.no_grad()
def main(dtype_name: str = "fp32") -> None:
    ours = SavedModel(SMOLVLM).with_vision().load("cpu", dtype_name).model
    dtype, flops = ours.layer_dtype, ours.architecture.vision.tower_flops([TILE])
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype).model.vision_model
    tile, matrix = torch.rand(3, *TILE) * 2 - 1, torch.randn(2048, 2048, dtype=dtype)
    products = round(flops / (2 * len(matrix) ** 3))
    work = {
        "torchtune-neuron": (lambda: ours.vision.tower([tile], dtype), flops),
        "transformers": (lambda: theirs(tile[None].to(dtype)), flops),
        "matmuls alone": (lambda: [matrix @ matrix.T for _ in range(products)], products * 2 * len(matrix) ** 3),
    }
    # On one thread, the process's own time leaves out whatever else the machine is doing.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    best = dict.fromkeys(work, float("inf"))
    for _ in range(ROUNDS):
        for name, (function, _) in work.items():
            start = clock()
            function()
            best[name] = min(best[name], clock() - start)
    print(f"{dtype_name}, {torch.get_num_threads()} threads, the best of {ROUNDS} rounds")
    for name, (_, count) in work.items():
        print(f"{name:18} {best[name]:6.2f} s {count / best[name] / 1e9:7.1f} GFLOP/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
