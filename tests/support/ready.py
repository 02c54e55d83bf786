"""The architectures of the built-in configs, built without any model files."""

import re
from functools import cache

import torch

from torchtune_neuron import models
from torchtune_neuron.utils.catalog import CONFIGS


def builders():
    modules = (getattr(models, name) for name in models.__all__ if name != "convert_weights")
    return {k: v for module in modules for k, v in vars(module).items() if getattr(v, "__name__", "") == "build"}


@cache
def ready_architectures():
    """Returns each architecture, by the name of its full-finetuning config."""
    found = builders()
    with torch.device("meta"):
        return {
            name: found.get(name.removeprefix("code_"), found.get(f"{name}_instruct"))().architecture
            for name in CONFIGS.built_in()
            if re.fullmatch(r".*\d[bm]", name)
        }
