"""The learning rate as a pure function of the step."""

import math

from torchtune_neuron.config.schema import ScheduleSection

DEFAULT_WARMUP_RATIO = 0.03


def warmup_steps(section: ScheduleSection, total_steps: int) -> int:
    if section.warmup_steps is not None:
        return section.warmup_steps
    default = 0 if section.name == "constant" else DEFAULT_WARMUP_RATIO
    return math.ceil(round((default if section.warmup_ratio is None else section.warmup_ratio) * total_steps, 9))


def lr_factor(section: ScheduleSection, step: int, total_steps: int) -> float:
    """Returns a step's fraction of the peak learning rate. Steps count from 1. Only `warmup_from_zero` gives 0."""
    warmup = warmup_steps(section, total_steps)
    if step <= warmup:
        return (step - 1 if section.warmup_from_zero else step) / warmup
    if section.name == "constant":
        return 1.0
    # The learning rate is constant until this step, and then decays to its minimum.
    held = max(warmup, total_steps - round(section.decay_ratio * total_steps)) if section.name == "wsd" else warmup
    done = max(0, step - 1 - held) / max(1, total_steps - held)
    left = (1 + math.cos(math.pi * done)) / 2 if section.name == "cosine" else 1 - done
    return section.min_lr_ratio + (1 - section.min_lr_ratio) * left
