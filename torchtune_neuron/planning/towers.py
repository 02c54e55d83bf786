"""What a job's frozen vision towers compute and keep on disk over the whole run."""

from typing import NamedTuple

from torchtune_neuron.config.schema import vision_of
from torchtune_neuron.forest.passes import distinct_images
from torchtune_neuron.job.job import Job
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.planning.plan import gib
from torchtune_neuron.planning.workload import Workload


class FrozenTowers(NamedTuple):
    flops: float = 0
    notes: tuple[str, ...] = ()


def frozen_towers(job: Job, workload: Workload) -> FrozenTowers:
    """Assumes an empty cache, and that within an epoch no two steps have the same image."""
    section, own = vision_of(job.config), job.base.architecture.vision
    # Each frozen tower, with the width of what is kept: the projector's output, if that is frozen too.
    towers = [(spec, spec.feature_width) for model in job.frozen_models.values() if (spec := model.architecture.vision)]
    if own and not section.train_tower:
        towers.append((own, own.feature_width if job.lora_spec else own.output_width))
    if not (towers and workload.largest_image):
        return FrozenTowers()
    steps, epochs = [distinct_images(step) for step in workload.steps], workload.epochs
    flops = workload.total(
        [sum(spec.tower_flops(image.tile_sizes) for spec, _ in towers for image in step) for step in steps]
    )
    features = workload.total([sum(image.tokens for image in step) for step in steps]) / epochs
    size = features * sum(width for _, width in towers) * PRECISIONS[job.config.dtype].computed.itemsize
    budget = section.cache_gib * 2**30
    kept = min(1, budget / size) if size else 1
    if kept == 1:
        note = f"Images: the frozen tower runs once for each, and keeps up to {gib(size)} of outputs on disk"
    else:
        note = (
            f"Images: the frozen tower's outputs take up to {gib(size)}, and vision.cache_gib={section.cache_gib:g} "
            f"keeps {kept:.0%} of them. The rest are computed at every use"
        )
    return FrozenTowers(flops * (kept / epochs + 1 - kept), (note,))
