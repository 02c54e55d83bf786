"""Compares training on images with TRL, with the same model, pixels, dtype and batch size, and a frozen tower.

    python scripts/benchmarks/images.py

The rows are those of examples/make_digits.py, at one tile an image. TRL computes every sample alone, whatever it shares
with others and in whichever epoch, so it is timed once, and all three rows of the result are compared with that.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from common import HERE, measure, read_rows

from torchtune_neuron.backends import backend_for

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WARM_UP, QUESTIONS = 1, 4


def write_rows(folder: Path, count: int) -> tuple[Path, Path]:
    """Writes two files of `count` rows: with one question about each image, and with four."""
    script = HERE.parents[1] / "examples/make_digits.py"
    subprocess.run([sys.executable, script, f"--train={count}", "--test=0", f"--output={folder}"], check=True)
    rows, files = read_rows(folder / "train.jsonl"), (folder / "one.jsonl", folder / "four.jsonl")
    for file, chosen in zip(files, (rows[::QUESTIONS], rows[:count]), strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in chosen))
    return files


def run(script: str, job: dict, scratch: Path) -> dict:
    fresh = tempfile.mkdtemp(dir=scratch)  # so that no run finds the features that another has kept
    result = measure(script, job | {"output": f"{fresh}/run"}, env=os.environ | {"TORCHTUNE_NEURON_CACHE": fresh})
    assert all(0 < norm < math.inf for norm in result["grad_norms"]), f"{script} had no gradient"
    return result


def throughput(result: dict, steps: slice) -> float:
    return sum(result["samples"][steps]) / sum(result["seconds"][steps])


def show(name: str, result: dict, steps: slice, note: str) -> None:
    memory = result["peak_memory"] / 2**30
    print(f"{name:44}{throughput(result, steps):8.2f} samples/s {memory:5.1f} GiB   {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLVLM, help="a model of SmolVLM's family")
    parser.add_argument("--dtype", choices=("fp32", "bf16"), help="by default, the one that dtype=auto picks")
    parser.add_argument("--batch", type=int, default=16, help="samples in a step; a multiple of 4")
    parser.add_argument("--micro-batch", type=int, default=4, help="TRL's micro-batch size")
    parser.add_argument("--steps", type=int, default=1, help="steps to time in the first epoch, after the warm-up")
    arguments = parser.parse_args()
    if arguments.batch % QUESTIONS or arguments.batch % arguments.micro_batch:
        parser.error(f"--batch must be a multiple of {QUESTIONS} and of --micro-batch")
    backend, steps = backend_for("auto"), WARM_UP + arguments.steps
    job = {"model": arguments.model, "dtype": arguments.dtype or backend.auto_dtype(), "batch": arguments.batch}
    job["micro_batch"] = arguments.micro_batch
    print(f"{job}, {backend.name}, {torch.get_num_threads()} threads, torch {torch.__version__}", flush=True)
    first_epoch, second_epoch = slice(WARM_UP, steps), slice(steps, None)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        one, four = write_rows(scratch / "digits", steps * arguments.batch)
        theirs = run("images_with_trl.py", job | {"rows": str(four)}, scratch)
        show("TRL", theirs, first_epoch, f"micro-batch {arguments.micro_batch}, sdpa")

        def compare(name: str, ours: dict, timed: slice) -> None:
            assert math.isclose(ours["pixels"], theirs["pixels"], rel_tol=1e-5), "TRL was given other pixels"
            show(name, ours, timed, f"{throughput(ours, timed) / throughput(theirs, first_epoch):.2f}x TRL")

        job["max_tokens"] = theirs["image_tokens"]
        ours = run("images_with_ours.py", job | {"rows": str(one), "epochs": 1}, scratch)
        compare("ours: one question an image, first epoch", ours, first_epoch)
        ours = run("images_with_ours.py", job | {"rows": str(four), "epochs": 2}, scratch)
        compare("ours: four questions an image, first epoch", ours, first_epoch)
        compare("ours: four questions an image, later epochs", ours, second_epoch)


if __name__ == "__main__":
    main()
