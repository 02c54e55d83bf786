"""The smallest GPUs that `tune plan` fits each ready config on, with one sample of 2,048 tokens for each device.

PYTHONPATH=. python scripts/benchmarks/smallest_cards.py
"""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.support.fake_cluster import token_rows
from tests.support.ready import ready_architectures
from tests.support.tiny import write_tokenizer
from torchtune_neuron import UserError
from torchtune_neuron.backends import backend_for
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.job.job import prepare
from torchtune_neuron.planning.planner import found_dtype, plan_ahead
from torchtune_neuron.utils.catalog import CONFIGS
from torchtune_neuron.utils.console import quiet
from torchtune_neuron.utils.files import write_json

CARDS = [(1, name) for name in ("t4", "l4", "a100-40gb", "l40s", "h100")] + [(2**n, "h100") for n in range(1, 9)]


def smallest(name: str, folder: Path) -> tuple[int, str]:
    for devices, card in CARDS:
        settings = [
            f"model={folder}",
            f"dataset={folder}/rows.jsonl",
            f"hardware={card}",
            f"global_batch_size={devices}",
        ]
        config, backend = load_config(DistributedConfig, name, [*settings, "max_steps=1"]), backend_for("cuda")
        try:
            plan_ahead(prepare(config, found_dtype(with_profiles(config), backend)), backend, devices)
        except UserError as error:
            if "This job needs" not in str(error):
                raise
        else:
            return devices, card
    raise RuntimeError(f"{name} fits none")


with tempfile.TemporaryDirectory() as scratch, quiet():
    folder, found = Path(scratch), defaultdict(list)
    write_tokenizer(folder)
    token_rows(folder / "rows.jsonl", 256, 2047)
    for name in CONFIGS.built_in():
        if architecture := ready_architectures().get(re.sub("_q?lora$", "", name)):
            write_json(folder / "config.json", architecture.hf_config)
            found[smallest(name, folder)].append(f"`{name}`")
for devices, card in filter(found.get, CARDS):
    print(f"| {f'{devices} x ' * (devices > 1)}`{card}` | {', '.join(found[devices, card])} |")
