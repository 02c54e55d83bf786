"""Compares validation loss after a few steps at the default learning rate and at a large model's usual one.

python scripts/benchmarks/defaults.py DATA MODEL [key=value ...]
"""

import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from torchtune_neuron.config import Config, load_config
from torchtune_neuron.training import Run, Trainer, token_loss
from torchtune_neuron.utils.console import quiet

STEPS, VALIDATION_ROWS = 8, 16


def trained(settings: list[str]) -> str:
    with tempfile.TemporaryDirectory() as folder, quiet():
        with Run(load_config(Config, None, [*settings, f"output_dir={folder}"])) as run:
            model = run.build_model()
            run.place(model)
            run.load_weights(model)
            model.tie_weights()
            for step in Trainer(run, model, token_loss).steps():
                for forest in step.passes():
                    step.backward(token_loss(model, forest))
                step.update()
        last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    return f"{last['val_loss']:.3f} at {run.config.optimizer.lr:g}"


data, name, *settings = sys.argv[1:]
for task, lora in product(("gsm8k", "banking77"), ("false", "true")):
    job = [f"model={name}", f"lora={lora}", f"max_steps={STEPS}", "global_batch_size=4", "val_answers=0"]
    job += [f"dataset={data}/{task}_train.jsonl", f"dataset_val={data}/{task}_test.jsonl"]
    job += [f"dataset_val.split=train[:{VALIDATION_ROWS}]", *settings]
    usual = f"optimizer.lr={2e-4 if lora == 'true' else 2e-5}"
    print(f"| {name} | {task} | lora={lora} | {trained(job)} | {trained([*job, usual])} |", flush=True)
