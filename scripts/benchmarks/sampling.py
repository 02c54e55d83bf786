"""Times generation against transformers, and a GRPO step against TRL, with the same model, prompts and dtype.

    python scripts/benchmarks/sampling.py DATA_FOLDER

The folder contains gsm8k_test.jsonl and banking77_test.jsonl (see docs/performance.md).
"""

import argparse
import tempfile
from pathlib import Path

from common import SMOLLM, measure

from torchtune_neuron.backends import backend_for

# The script, the data file, the number of prompts, and the limit on new tokens.
WORKLOADS = {
    "generate-gsm8k": ("generating.py", "gsm8k_test", 64, 256),
    "generate-banking77": ("generating.py", "banking77_test", 256, 16),
    "grpo-gsm8k": ("grpo_step.py", "gsm8k_test", 4, 128),
    "grpo-gsm8k-short": ("grpo_step.py", "gsm8k_test", 2, 64),
    "grpo-banking77": ("grpo_step.py", "banking77_test", 4, 16),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--dtype", choices=("fp32", "bf16"), help="by default, the one that dtype=auto picks")
    parser.add_argument("--only", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--sides", nargs="*", choices=("peer", "ours"), default=("peer", "ours"))
    arguments = parser.parse_args()
    dtype = arguments.dtype or backend_for("auto").auto_dtype()
    for name in arguments.only:
        script, file, prompts, tokens = WORKLOADS[name]
        job = {"model": arguments.model, "dtype": dtype, "rows": str(arguments.data / f"{file}.jsonl")}
        seconds = {}
        for side in arguments.sides:
            with tempfile.TemporaryDirectory() as output:
                result = measure(script, job | {"side": side, "prompts": prompts, "tokens": tokens, "output": output})
            seconds[side], memory = result["seconds"], result["peak_memory"] / 2**30
            print(
                f"{name}, {dtype}, {side}: {seconds[side]:.1f} s, {memory:.1f} GiB, {result['tokens']:,} new tokens",
                flush=True,
            )
        if len(seconds) == 2:
            print(f"  {seconds['peer'] / seconds['ours']:.2f}x", flush=True)


if __name__ == "__main__":
    main()
