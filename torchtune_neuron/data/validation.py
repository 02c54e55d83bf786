"""Reads validation data like the training data, or splits it off, and keeps it out of training."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from torchtune_neuron.config.schema import Config, DatasetSection, as_list
from torchtune_neuron.data.dataset import Dataset, Part
from torchtune_neuron.data.shared_defaults import shared_row_options
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed

_WHY_LEFT_OUT = "they are validation samples too, in whole or in part"


class Overlap:
    """Finds the training samples that would leak validation data.

    A sample does if it has the same tokens as a validation sample, or if one of the two chats is the start of the
    other, reasoning aside. Chats that only open alike, as with a greeting, do not overlap.
    """

    def __init__(self, validation: Dataset) -> None:
        answers = np.concatenate([_answers_of(part) for part in validation.parts])
        self._tokens = set(validation.digests.tolist())
        self._answers = set(answers["digest"].tolist())
        self._last_answers = set(answers["digest"][answers["is_last"]].tolist())

    def includes(self, sample: Sample, answer_digests: list[int]) -> bool:
        """Whether a sample of a stream overlaps."""
        if answer_digests and (answer_digests[-1] in self._answers or self._last_answers.intersection(answer_digests)):
            return True
        tokens = np.concatenate([sequence.tokens for sequence in sample.sequences]).astype(np.int32)
        return int.from_bytes(hashlib.sha1(tokens.tobytes(), usedforsecurity=False).digest()[:8]) in self._tokens

    def removed_from(self, part: Part) -> Part:
        """Returns a stored part without its overlapping samples."""
        answers = part.store.answers
        is_shared = _is_in(answers["digest"], self._last_answers)
        is_shared |= answers["is_last"] & _is_in(answers["digest"], self._answers)
        overlaps = _is_in(part.store.samples["digest"], self._tokens)
        overlaps[answers["sample"][is_shared]] = True
        return replace(part, positions=part.positions[~overlaps[part.positions]])


def _answers_of(part: Part) -> np.ndarray:
    return part.store.answers[np.isin(part.store.answers["sample"], part.positions)]


def _is_in(digests: np.ndarray, wanted: set[int]) -> np.ndarray:
    return np.isin(digests, np.fromiter(wanted, np.uint64))


def read_as_training(section: DatasetSection, config: Config, read: Callable[[DatasetSection], Part]) -> Part:
    """Reads validation rows with the training data's options, unless they have their own options or other columns."""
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
    """Returns the training parts and the validation parts, which have a fraction of each part's distinct samples."""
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
    """Removes the training samples that overlap the validation data, and logs their count."""
    kept = list(map(Overlap(validation).removed_from, parts))
    before, after = _sample_count(parts), _sample_count(kept)
    if not all(len(part.positions) for part in kept):
        raise UserError(
            "Every row of a training dataset is in dataset_val too, and validation rows are never trained. "
            "Give dataset_val other rows, or a fraction such as 0.05."
        )
    if after < before:
        log.warning(f"{before - after:,} of {before:,} training samples are left out: {_WHY_LEFT_OUT}.")
    return kept


def announce_overlap_of_stream(start: list[Part], validation: Dataset) -> None:
    """Logs how many of a stream's first samples overlap the validation data. The stream skips them as it is read."""
    before, after = _sample_count(start), _sample_count(map(Overlap(validation).removed_from, start))
    if after < before:
        log.warning(f"{before - after:,} of the stream's first {before:,} samples are left out: {_WHY_LEFT_OUT}.")


def _sample_count(parts: Iterable[Part]) -> int:
    return sum(len(part.positions) for part in parts)
