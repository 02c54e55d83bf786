"""Runs jobs in the XLA environment, and records what XLA did in each step."""

import json
import os
import re
import sys
from itertools import pairwise
from pathlib import Path

import torch.distributed as dist

from torchtune_neuron.backends import XLA
from torchtune_neuron.config import load_config
from torchtune_neuron.training import Trainer
from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of
from torchtune_neuron.utils.errors import TuneError

backend = XLA()
backend.configure_environment(1)
backend.start(with_process_group=os.environ["STYLE"] == "processes")
if os.environ["STYLE"] == "hosts":
    dist.init_process_group("gloo")

import torch_xla  # noqa: E402
from torch_xla.core import xla_model  # noqa: E402
from torch_xla.debug import metrics  # noqa: E402

from torchtune_neuron.parallel.zero1 import Zero1Placement  # noqa: E402

steps, after_update = Trainer.steps, Zero1Placement.after_update


def counters():
    return backend.compilations(), (metrics.metric_data("TransferFromDeviceTime") or (0,))[0]


def note_stream(block, arguments, result):
    seen["stream"] = torch_xla._XLAC._get_xla_sharding_spec(result[0] if isinstance(result, tuple) else result)


def counting_steps(trainer):
    seen["sharding"] = torch_xla._XLAC._get_xla_sharding_spec(trainer.engine.model.layers[0].mlp.down_proj.weight)
    trainer.engine.model.layers[0].register_forward_hook(note_stream)
    counts = []
    for step in steps(trainer):
        counts.append(counters())
        yield step
    counts.append(counters())
    seen["compilations"] = [compiled - counts[0][0] for compiled, _ in counts[1:]]
    seen["transfers"] = [after[1] - before[1] for before, after in pairwise(counts)]


def tracing_update(placement, model):
    after_update(placement, model)
    if "collectives" not in seen:
        graph = torch_xla._XLAC._get_xla_tensors_hlo(list(model.parameters()))
        seen["collectives"] = sorted(set(re.findall(r"(all-gather|reduce-scatter|all-reduce)\(", graph)))


Trainer.steps, Zero1Placement.after_update = counting_steps, tracing_update
jobs, observed = Path(sys.argv[1]), {}
for name, (recipe, overrides) in json.loads(jobs.read_text()).items():
    print("job", name, file=sys.stderr)
    seen = observed[name] = {"error": None}
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = str(int(name == "precompile"))
    main = load_recipe(find_recipe(recipe))
    try:
        main(load_config(schema_of(main), None, overrides))
    except TuneError as error:
        seen["error"] = str(error)
    seen["fallbacks"] = backend.fallbacks()
xla_model.wait_device_ops()
jobs.with_name("observed.json").write_text(json.dumps(observed))
