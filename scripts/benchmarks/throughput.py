"""Measures tokens per second without shared prefixes, on random weights: Llama 3 8B with LoRA, Qwen 2.5 1.5B in full.

python scripts/benchmarks/throughput.py [--layers N]
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from common import measure, write_random_model

from torchtune_neuron.backends import backend_for

MODELS = {"llama3.llama3_8b": "lora", "qwen2_5.qwen2_5_1_5b_instruct": "full"}
WARM_UP, TIMED = 3, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, help="use only this many layers, to try the script on a small machine")
    parser.add_argument("--length", type=int, default=2048, help="tokens per sample")
    parser.add_argument("--batch", type=int, default=16, help="samples per step")
    arguments, draw = parser.parse_args(), random.Random(0)
    changes = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    for builder, method in MODELS.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            rows = (
                [row, *draw.choices(range(100_000), k=arguments.length)]
                for row in range(arguments.batch * (WARM_UP + TIMED))
            )
            (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
            job = {"model": str(write_random_model(folder / "model", builder, **changes)), "method": method}
            job |= {"rows": str(folder / "rows.jsonl"), "output": str(folder / "run"), "dtype": "bf16"}
            result = measure("with_ours.py", job | {"batch": arguments.batch})
        assert all(norm > 0 for norm in result["grad_norms"])
        seconds = sum(result["seconds"][WARM_UP:]) / TIMED
        print(
            f"{builder}, {method}, {backend_for('auto').name}: "
            f"{arguments.batch * arguments.length / seconds:,.0f} tokens/s, "
            f"{result['flops'] / seconds / 1e12:.3g} TFLOP/s, {result['device_memory'] / 2**30:.1f} GiB; "
            f"warm-up and compiling took {sum(result['seconds'][:WARM_UP]):.0f} s"
        )


if __name__ == "__main__":
    main()
