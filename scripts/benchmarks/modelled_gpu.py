"""Counts the work of a full-size step on a simulated GPU, and models its time on an H100. It needs the `dev` extra.

python scripts/benchmarks/modelled_gpu.py [BUILDER [key=value ...]]
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.fake_cluster import token_rows, weightless_model
from tests.support.simulated_gpu import GPUS, with_shapes
from tests.support.simulated_gpu.counting import count_run
from tests.support.simulated_gpu.time_model import Cost

JOBS = [("llama3.llama3_8b", ["lora=true"]), ("qwen2_5.qwen2_5_1_5b_instruct", [])]


def line(label: str, cost: Cost) -> str:
    counts = f"{cost.launches:6,} launches {cost.bytes / 1e9:7,.0f} GB {cost.flops / 1e12:6,.0f} TFLOP"
    return f"  {label:24}{counts} {cost.seconds * 1e3:8,.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builder", nargs="?", help="such as gemma.gemma_2b")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--card", choices=GPUS, default="h100")
    parser.add_argument("--length", type=int, default=2048, help="tokens per sample")
    parser.add_argument("--batch", type=int, default=16, help="samples per step")
    arguments = parser.parse_intermixed_args()
    for builder, overrides in [(arguments.builder, arguments.overrides)] if arguments.builder else JOBS:
        with tempfile.TemporaryDirectory() as name:
            model = weightless_model(Path(name, "model"), builder)
            rows = token_rows(Path(name, "rows.jsonl"), 2 * arguments.batch, arguments.length)
            job = [
                f"model={model}",
                f"dataset={rows}",
                f"output_dir={name}/run",
                f"global_batch_size={arguments.batch}",
            ]
            counts = with_shapes(arguments.card, count_run, ["full_finetune_single_device", *job, *overrides])
        first, step = counts.steps
        print(builder, *overrides, f"activation_checkpointing={counts.plan['activation_checkpointing']}")
        print(f"  passes of {step.slots}; {first.graphs} graphs, {step.graphs} more in step 2; {step.waits} waits")
        print(f"  peak {step.peak / 2**30:.1f} GiB, planned {counts.plan['peak_memory'] / 2**30:.1f}")
        costs = step.costs(arguments.length)
        for (phase, kind), cost in sorted(costs.items()):
            print(line(f"{phase}: {kind}", cost))
        total = sum(costs.values(), Cost())
        print(line("all", total), f"-> {step.tokens / total.seconds:,.0f} tokens/s, modelled", flush=True)


if __name__ == "__main__":
    main()
