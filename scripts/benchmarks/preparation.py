"""Compares the time and memory of preparing chat rows with TRL's. Ours is also run on fewer rows, and from its cache.

    python scripts/benchmarks/preparation.py CHATS.jsonl [--rows 200000]

The file's rows are repeated, with a different number before each question.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from common import SMOLLM, given_job, measure, read_rows, report


def prepare_with_ours(job: dict) -> None:
    from torchtune_neuron.config import Config, load_config
    from torchtune_neuron.training import Run

    start = time.time()
    with Run(load_config(Config, None, [f"model={SMOLLM}", f"dataset={job['rows']}", f"output_dir={job['output']}"])):
        report(seconds=time.time() - start, with_imports=time.time() - job["launched"])


def prepare_with_trl(job: dict) -> None:
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    model, start = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM), time.time()
    rows = datasets.load_dataset("json", data_files=job["rows"], split="train", cache_dir=job["output"])
    cores = len(os.sched_getaffinity(0))
    SFTTrainer(
        model,
        SFTConfig(job["output"], use_cpu=True, dataset_num_proc=cores, assistant_only_loss=True),
        train_dataset=rows,
    )
    report(seconds=time.time() - start, with_imports=time.time() - job["launched"])


def write_repeated(rows: list[dict], count: int, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for index in range(count):
            *history, question, answer = rows[index % len(rows)]["messages"]
            numbered = question | {"content": f"{index}. {question['content']}"}
            print(json.dumps({"messages": [*history, numbered, answer]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("chats")
    parser.add_argument("--rows", type=int, default=200_000)
    arguments = parser.parse_args()
    runs = [
        ("ours", arguments.rows // 10),
        ("ours", arguments.rows),
        ("ours, again", arguments.rows),
        ("TRL", arguments.rows),
    ]
    with tempfile.TemporaryDirectory() as name:
        os.environ["TORCHTUNE_NEURON_CACHE"] = name
        for index, (who, count) in enumerate(runs):
            if not (file := Path(name, f"{count}.jsonl")).exists():
                write_repeated(read_rows(arguments.chats), count, file)
            result = measure("preparation.py", {"who": who, "rows": str(file), "output": f"{name}/{index}"})
            print(
                f"{who:12}{count:9,} rows {result['seconds']:7.1f} s ({result['with_imports']:.1f} s from the command) "
                f"{result['peak_memory'] / 2**30:5.2f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[-1].startswith("{"):
        (prepare_with_trl if given_job()["who"] == "TRL" else prepare_with_ours)(given_job())
    else:
        main()
