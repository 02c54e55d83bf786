"""Checks before the first step that the disk has space for what the run will write."""

import shutil
from pathlib import Path
from typing import NamedTuple

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config.schema import vision_of
from torchtune_neuron.job.defaults import MOST_CURVE_POINTS
from torchtune_neuron.job.job import Job
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.planning.plan import Plan, gib
from torchtune_neuron.training.storage.checkpoints import keeps_best, keeps_last_step
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError


def require_disk_space(job: Job, plan: Plan, epochs: int, folder: Path) -> None:
    """Refuses a run whose files will not fit.

    The first checkpoint of `save_every_n_minutes` must also fit. Later ones may never be due, so they only warn.
    """
    config, (results, checkpoint, due, most) = job.config, _sizes(job, plan, epochs)
    present = len(RunFolder(folder).checkpoints())
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    needed = results + checkpoint * min(due, max(1, most - present))
    remedy = "Free some space, choose another output_dir, lower keep_last_n, or set save_only_model=true."
    if free < needed:
        raise UserError(f"The run will write {gib(needed)} to {folder}, which has {gib(free)} free. {remedy}")
    if config.save_every_n_minutes and free < results + checkpoint:
        raise UserError(
            f"{folder} has {gib(free)} free, but the final model and the first checkpoint (due after "
            f"{config.save_every_n_minutes:g} minutes) take {gib(results + checkpoint)}. Free some space, choose "
            "another output_dir, or set save_only_model=true. To turn timed saves off, set save_every_n_minutes=null."
        )
    if config.save_every_n_minutes and free < results + checkpoint * (most - present):
        log.warning(
            f"{folder} has {gib(free)} free, and a long run keeps {most} checkpoints of {gib(checkpoint)}. {remedy}"
        )


def most_disk_space(job: Job, plan: Plan, epochs: int) -> int:
    """Returns the most bytes that the run's folder can come to hold."""
    results, checkpoint, _, most = _sizes(job, plan, epochs)
    return results + checkpoint * max(1, most)


class _Sizes(NamedTuple):
    results: int  # bytes of the final model and its copies
    checkpoint: int  # bytes
    due: int  # checkpoints that are written whatever the run's speed
    most: int  # checkpoints that exist at once


def _sizes(job: Job, plan: Plan, epochs: int) -> _Sizes:
    config, stored = job.config, job.base.architecture.hf_config
    size = 4 if config.lora else PRECISIONS[config.dtype][0].itemsize
    checkpoint = plan.trained_parameters * size * (1 if config.save_only_model else 3)
    is_16_bit = "16" in str(stored.get("dtype") or stored.get("torch_dtype")) and not job.rounding
    vision = job.base.architecture.vision
    parameters = job.base.architecture.parameters + (
        vision.tower_parameters + vision.projector_parameters if vision else 0
    )
    model = parameters * (2 if is_16_bit else 4)
    if vision and not (config.lora or vision_of(config).train_tower):
        checkpoint += vision.tower_parameters * size
    results = model
    if config.lora:
        results = plan.trained_parameters * size + (model if config.lora.merge else 0)
    if config.export_every_epoch:
        results *= 1 + epochs
    if keeps_last_step(config):
        results += checkpoint
    if not config.lora and (job.rounding or size != (2 if is_16_bit else 4)):
        # A copy of the weights as they are trained stays until the export ends.
        results += plan.trained_parameters * size
    periods = ((plan.steps, config.save_every_n_steps), (epochs, config.save_every_n_epochs))
    due = sum(total // period for total, period in periods if period)
    if keeps_best(config):  # any validation may be the best so far
        period = config.run_val_every_n_steps
        due += epochs + (plan.steps // period if period else MOST_CURVE_POINTS)
    # An old checkpoint is deleted only after the new one is complete.
    most = config.keep_last_n + (2 if keeps_best(config) else 1) if config.keep_last_n else due
    return _Sizes(results, checkpoint, due, most)
