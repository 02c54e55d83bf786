"""One rank of `train_on_ranks`. It makes the process group itself, as Ray does."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.curves import blank_curves
from torchtune_neuron.config import load_config
from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of

if __name__ == "__main__":
    torch.compile = partial(torch.compile, backend="aot_eager")  # generating C++ on every rank would take minutes
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    for name, (recipe, overrides) in json.loads(Path(sys.argv[1]).read_text()).items():
        print("job", name, file=sys.stderr)
        main = load_recipe(find_recipe(recipe))
        with blank_curves():
            main(load_config(schema_of(main), None, overrides))
    dist.barrier()
    dist.destroy_process_group()
