"""Counts the work of a decoding step on a simulated GPU, and models its time on an H100. It needs the `dev` extra.

python scripts/benchmarks/modelled_decoding.py [BUILDER] [--rows 64] [--keys 512] [--lora RANK]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.simulated_gpu import with_shapes
from tests.support.simulated_gpu.counting import count_decoding, distinct_requests
from tests.support.simulated_gpu.time_model import Cost
from torchtune_neuron.modules.lora import LoRASpec

TARGETS = "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("builder", nargs="?", default="qwen2_5.qwen2_5_1_5b_instruct")
    parser.add_argument("--rows", type=int, default=64, help="sequences, which share no prefix")
    parser.add_argument("--keys", type=int, default=512, help="tokens in each sequence's cache")
    parser.add_argument("--lora", type=int, metavar="RANK", help="with unmerged adapters on every projection")
    arguments = parser.parse_args()
    lora = arguments.lora and LoRASpec(rank=arguments.lora, alpha=2 * arguments.lora, targets=TARGETS)
    requests = distinct_requests(arguments.rows, arguments.keys)
    counts = with_shapes("h100", count_decoding, arguments.builder, requests, lora=lora)
    first, burst = counts.bursts
    print(f"{first.graphs} programs; then {burst.replays} replays and {burst.waits} wait in {burst.steps} steps")
    costs = burst.costs()
    total, least = sum(costs.values(), Cost()), counts.least_seconds(burst, arguments.rows)
    for kind, cost in (*sorted(costs.items()), ("one step", total)):
        launches, size, _, seconds = (number / burst.steps for number in cost)
        print(f"  {kind:14}{launches:6,.0f} launches {size / 1e6:7,.0f} MB {seconds * 1e3:7.3f} ms")
    print(f"{total.seconds / least:.2f} times one read of the weights and the cache, ", end="")
    print(f"{least / burst.steps * 1e3:.3f} ms; {arguments.rows * burst.steps / total.seconds:,.0f} tokens/s, modelled")


if __name__ == "__main__":
    main()
