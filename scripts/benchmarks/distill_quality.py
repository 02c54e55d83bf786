"""Measures how close on-policy and offline distillation bring a student to its teacher, given the same budget.

    python scripts/benchmarks/distill_quality.py gsm8k_train.jsonl gsm8k_test.jsonl

Both files hold `messages` rows. Both methods train on the same prompts for the same steps, at the default learning
rate, with the KL term as the whole loss. The dataset's answers are cut to the length that the student may sample.
"""

import argparse
import json
import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

from common import SMOLLM, read_rows
from tokenizers import Tokenizer

from torchtune_neuron import finetune
from torchtune_neuron.config import DistillConfig, load_config
from torchtune_neuron.training import Engine, Run, StudentRollouts
from torchtune_neuron.training.recipe import find_recipe
from torchtune_neuron.utils.hub import ModelFiles

METHODS = ("before", "on_policy", "offline")


def write_rows(source, count, file, arguments):
    tokenizer = Tokenizer.from_file(str(ModelFiles.find(arguments.student).folder / "tokenizer.json"))
    rows = read_rows(source)[:count]
    for answer in (row["messages"][-1] for row in rows):
        ids = tokenizer.encode(answer["content"], add_special_tokens=False).ids
        answer["content"] = tokenizer.decode(ids[: arguments.tokens - 1])  # the template adds an end token
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def train(method, rows, output, arguments):
    section = {"on_policy": True, "max_new_tokens": arguments.tokens} if method == "on_policy" else {"ratio": 1}
    settings = {"global_batch_size": arguments.prompts, "dtype": "fp32", "output_dir": output}
    start = time.process_time()
    result = finetune(arguments.student, rows, distill={"teacher": arguments.teacher, **section}, **settings)
    tokens = sum(line["tokens_trained"] for line in result.metrics)
    return result.final, {"tokens_trained": tokens, "cpu_seconds": round(time.process_time() - start)}


def divergences(student, rows, output, arguments):
    """Returns the reverse KL on the student's own answers to `rows`, and the forward KL on the rows' answers."""
    recipe = runpy.run_path(str(find_recipe("distill")))
    settings = [f"model={student}", f"dataset={rows}", f"dataset_val={rows}", f"output_dir={output}", "dtype=fp32"]
    settings += [f"distill.teacher={arguments.teacher}", "distill.on_policy=true", "max_seq_len=512"]
    settings += [f"distill.max_new_tokens={arguments.tokens}", f"global_batch_size={arguments.held_out}"]
    with Run(config := load_config(DistillConfig, None, settings)) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        engine, given = Engine(run.runtime, model), {"teacher": run.load_teacher(), "config": config}
        own = StudentRollouts(run, partial(recipe["reverse_kl"], **given)).validate(engine)
        batch = run.plan.packer.pack(engine.tokenize(read_rows(rows)))
        data = engine.evaluate([batch], partial(recipe["distillation_loss"], **given), "token", lambda: False)
    return {"reverse_kl": own["kl"], "completion_length": own["completion_length"], "forward_kl": data["kl"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--student", default=SMOLLM)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompts", type=int, default=8, help="in a step")
    parser.add_argument("--tokens", type=int, default=64, help="the longest answer")
    parser.add_argument("--held-out", type=int, default=24)
    arguments = parser.parse_args()
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as name:
            folder, student, costs = Path(name), arguments.student, {}
            held_out = write_rows(arguments.test, arguments.held_out, folder / "test.jsonl", arguments)
            if method != "before":
                rows = write_rows(
                    arguments.train, arguments.steps * arguments.prompts, folder / "train.jsonl", arguments
                )
                student, costs = train(method, rows, folder / "run", arguments)
            found = divergences(student, held_out, folder / "measuring", arguments)
            print(json.dumps({"method": method, **found, **costs}), flush=True)


if __name__ == "__main__":
    main()
