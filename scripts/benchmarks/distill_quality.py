"""Measures how close on-policy and offline distillation bring a student to its teacher, given the same budget.

    python scripts/benchmarks/distill_quality.py gsm8k_train.jsonl gsm8k_test.jsonl

Both files hold `messages` rows. Both methods train on the same prompts for the same steps, at the same learning
rate, with the KL term as the whole loss. The dataset's answers are cut to the length that the student may sample. Each
KL is printed with its standard error over the held-out prompts.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from common import SMOLLM, read_rows
from tokenizers import Tokenizer

from torchtune_neuron import finetune
from torchtune_neuron.config import DistillConfig, load_config
from torchtune_neuron.training import Engine, Run, StudentRollouts
from torchtune_neuron.utils.hub import ModelFiles

METHODS = ("before", "on_policy", "offline")


class Divergence:
    """An objective that keeps each answer's summed KL and length, which a standard error needs."""

    def __init__(self, teacher, is_reverse):
        self.teacher, self.is_reverse, self.sums, self.lengths = teacher, is_reverse, [], []

    def __call__(self, model, forest):
        teacher_logits, values = self.teacher(forest, lambda logits: logits), []

        def per_target(chunk):
            student, teacher = chunk.logits.log_softmax(-1), teacher_logits.at(chunk.place).log_softmax(-1)
            p, q = (student, teacher) if self.is_reverse else (teacher, student)
            values.append((p.exp() * (p - q)).sum(-1))
            return values[-1]

        total = model(forest, lambda logits: logits.sum(per_target))
        sequences, weights = forest.targets.sequence[0], forest.targets.weight[0]
        self.sums.append(sequences.bincount(torch.cat(values) * weights))
        self.lengths.append(sequences.bincount(weights))
        return total

    def mean_and_error(self):
        sums, lengths = torch.cat(self.sums), torch.cat(self.lengths)
        mean = sums.sum() / lengths.sum()
        return round(mean.item(), 4), round(((sums - mean * lengths).norm() / lengths.sum()).item(), 4)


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
    settings["optimizer"] = {"lr": arguments.lr}
    start = time.process_time()
    result = finetune(arguments.student, rows, distill={"teacher": arguments.teacher, **section}, **settings)
    tokens = sum(line["tokens_trained"] for line in result.metrics)
    return result.final, {"tokens_trained": tokens, "cpu_seconds": round(time.process_time() - start)}


def divergences(student, rows, output, arguments):
    """Returns the reverse KL on the student's own answers to `rows`, and the forward KL on the rows' answers."""
    # A run needs training rows, and sizes its cache for one step of them.
    unused = rows.with_name("unused.jsonl")
    unused.write_text("".join(json.dumps({"prompt": str(number)}) + "\n" for number in range(arguments.held_out)))
    settings = [f"model={student}", f"dataset={unused}", f"dataset_val={rows}", f"output_dir={output}", "dtype=fp32"]
    settings += [f"distill.teacher={arguments.teacher}", "distill.on_policy=true", "max_seq_len=512"]
    settings += [f"distill.max_new_tokens={arguments.tokens}", f"global_batch_size={arguments.held_out}"]
    with Run(load_config(DistillConfig, None, settings)) as run:
        model = run.build_model()
        run.place(model)
        run.load_weights(model)
        model.tie_weights()
        engine, teacher = Engine(run.runtime, model), run.load_teacher()
        reverse, forward = Divergence(teacher, is_reverse=True), Divergence(teacher, is_reverse=False)
        length = StudentRollouts(run, reverse).validate(engine)["completion_length"]
        engine.evaluate([run.plan.packer.pack(engine.tokenize(read_rows(rows)))], forward, "token", lambda: False)
    return {"reverse_kl": reverse.mean_and_error(), "forward_kl": forward.mean_and_error(), "answer_tokens": length}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--student", default=SMOLLM)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=5e-5)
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
