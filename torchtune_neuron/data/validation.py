"""Validation data: read like the training data or split from it, and kept out of training."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchtune_neuron.config.schema import Config, DatasetSection, as_list
from torchtune_neuron.data.dataset import Dataset, Part
from torchtune_neuron.data.shared_defaults import shared_row_options
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed


def read_as_training(section: DatasetSection, config: Config, read: Callable[[DatasetSection], Part]) -> Part:
    """Reads validation rows with the training data's options, unless they have their own, or other columns."""
    shared = shared_row_options(as_list(config.dataset))
    ignored = {name: "" for name, column in shared.get("columns", {}).items() if not column}
    if not section.format and section.prompt_style == "plain":
        section = replace(section, prompt_style=shared.get("prompt_style", "plain"))
    mapped = replace(section, format=shared.get("format"), columns=shared.get("columns", {}) | section.columns)
    section = replace(section, columns=ignored | section.columns)
    if section.format or any(section.columns.values()) or mapped == section:
        return read(section)
    try:
        return read(mapped)
    except UserError as error:
        try:
            return read(section)
        except UserError:
            raise error from None


def hold_out(parts: list[Part], fraction: float, seed: int) -> tuple[list[Part], list[Part]]:
    """Holds out a fraction of each part's distinct samples."""
    kept, held_out = [], []
    for number, part in enumerate(parts):
        order = np.random.RandomState(derive_seed(seed, "validation", number) % 2**32).permutation(part.positions)
        distinct = order[np.sort(np.unique(part.store.samples["digest"][order], return_index=True)[1])]
        if len(distinct) < 2:
            raise UserError(
                f"dataset_val={fraction} needs at least 2 different samples in each dataset. Remove it, or add rows."
            )
        chosen = np.sort(distinct[: min(max(1, round(fraction * len(distinct))), len(distinct) - 1)])
        held_out.append(replace(part, positions=chosen, weight=1.0))
        kept.append(replace(part, positions=np.setdiff1d(part.positions, chosen)))
    return kept, held_out


def without_validation(parts: list[Part], validation: Dataset) -> list[Part]:
    """Takes out the training samples that are validation samples too."""
    kept = []
    for part in parts:
        is_held_out = np.isin(part.store.samples["digest"][part.positions], validation.digests)
        kept.append(replace(part, positions=part.positions[~is_held_out]))
    before, after = (sum(len(part.positions) for part in each) for each in (parts, kept))
    if not all(len(part.positions) for part in kept):
        raise UserError(
            "Every row of a training dataset is in dataset_val too, and validation rows are never trained. "
            "Give dataset_val other rows, or a fraction such as 0.05."
        )
    if after < before:
        log.warning(f"{before - after:,} of {before:,} training samples are left out: they are validation samples too.")
    return kept
