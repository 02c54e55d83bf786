"""Measures how long training pauses for a save, with and without `save_in_background`.

python scripts/benchmarks/save_pause.py MODEL DATA
"""

import sys
import tempfile
import time

from torchtune_neuron.config import Config, load_config
from torchtune_neuron.training import Run, Trainer, token_loss
from torchtune_neuron.utils.console import quiet

for in_background in ("false", "true"):
    with tempfile.TemporaryDirectory() as folder, quiet():
        settings = [f"model={sys.argv[1]}", f"dataset={sys.argv[2]}", f"save_in_background={in_background}"]
        settings += [
            f"output_dir={folder}",
            "dtype=fp32",
            "global_batch_size=2",
            "max_steps=10",
            "save_every_n_steps=3",
        ]
        with Run(load_config(Config, None, settings)) as run:
            model = run.build_model()
            run.place(model)
            run.load_weights(model)
            model.tie_weights()
            pauses, ended = [], 0.0
            for step in Trainer(run, model, token_loss).steps():
                if step.number % 3 == 1 and ended:
                    pauses.append(time.perf_counter() - ended)
                for forest in step.passes():
                    step.backward(token_loss(model, forest))
                step.update()
                ended = time.perf_counter()
    print(f"save_in_background={in_background}:", ", ".join(f"{pause:.2f} s" for pause in pauses))
