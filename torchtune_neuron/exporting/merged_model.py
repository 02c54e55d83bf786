"""`tune merge`: writes an adapter and its base model as one Hugging Face model, as a run writes `final/`."""

import os
import shutil
from pathlib import Path

import torch

from torchtune_neuron.checkpoint.folders import atomic_folder
from torchtune_neuron.checkpoint.merging import write_merged
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.planning.plan import gib
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.host_group import HostGroup


def merge(name: str, base_model: str | None, output: Path) -> None:
    if (run := RunFolder(Path(name).expanduser())).has_settings() and run.adapter.is_dir():
        name = str(run.adapter)
    saved = SavedModel(name, base_model=base_model)
    if saved.adapter is None:
        raise UserError(f"{name} is a whole model, so there is nothing to merge. Name an adapter, or a LoRA run.")
    saved.adapter.require_only_text_model()
    base, weights = saved.base, saved.adapted_weights()
    dtype = weights.dtype or base.dtype or torch.float32
    require_room(output := output.resolve(), base.architecture.parameters * dtype.itemsize)
    sidecars = saved.sidecars()
    with atomic_folder(output, group := HostGroup()) as partial:
        sidecars.write(partial, dtype, "A LoRA adapter, merged into its base model by torchtune-neuron.")
        write_merged(partial, base, weights, group)
    log.info(f"Saved {output}")


def require_room(output: Path, size: int) -> None:
    """Refuses a place where a new model folder of this size cannot be written, or would replace anything."""
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"{output} exists, and is not an empty folder. Choose another --output.")
    nearest = next(path for path in output.parents if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot create a folder in {nearest}. Choose another --output.")
    if (free := shutil.disk_usage(nearest).free) < size:
        raise UserError(f"The model takes {gib(size)}, and {nearest} has {gib(free)} free.")
