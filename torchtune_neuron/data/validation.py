"""Reads validation data like the training data, or splits it off, and keeps it out of training."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from torchtune_neuron.config.schema import Config, DatasetSection, as_list
from torchtune_neuron.data.dataset import Dataset, Part
from torchtune_neuron.data.encoding.store import sample_digest
from torchtune_neuron.data.image_groups import linked_groups
from torchtune_neuron.data.shared_defaults import shared_row_options
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed

_WHY_LEFT_OUT = "they are validation samples too, in whole or in part"


class Overlap:
    """Finds the training samples that would leak validation data.

    A sample does if it has the same tokens and images as a validation sample, or if one of the two chats is the start
    of the other, reasoning aside. Chats that only open alike, as with a greeting, do not overlap.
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
        images = (placed.image for sequence in sample.sequences for placed in sequence.images)
        return sample_digest(tokens.tobytes(), images) in self._tokens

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
    if any(part.store.report.images for part in parts) and (split := _hold_out_images(parts, fraction, seed)):
        return split
    kept, held_out = [], []
    for number, part in enumerate(parts):
        order = _random(seed, number).permutation(part.positions)
        distinct = order[np.sort(np.unique(part.store.samples["digest"][order], return_index=True)[1])]
        if len(distinct) < 2:
            raise UserError(
                f"dataset_val={fraction} needs at least 2 different samples in each dataset. Remove it, or add rows."
            )
        chosen = np.sort(distinct[: min(max(1, round(fraction * len(distinct))), len(distinct) - 1)])
        held_out.append(replace(part, positions=chosen, weight=1.0))
        kept.append(replace(part, positions=np.setdiff1d(part.positions, chosen)))
    return kept, held_out


def _hold_out_images(parts: list[Part], fraction: float, seed: int) -> tuple[list[Part], list[Part]] | None:
    """Splits so that all rows of an image are on one side. Returns None if shared images leave no such split."""
    is_held: dict[int, bool] = {}  # by group. An image may be in several datasets.
    kept, held_out = [], []
    for number, (part, groups) in enumerate(zip(parts, linked_groups(parts), strict=True)):
        names, counts = np.unique(groups[part.positions], return_counts=True)
        sizes = dict(zip(names.tolist(), counts.tolist(), strict=True))
        free = [name for name in _random(seed, number).permutation(names).tolist() if name not in is_held]
        wanted, taken = fraction * len(part.positions), sum(sizes[name] for name in sizes if is_held.get(name))
        for name in free:
            is_held[name] = taken + sizes[name] / 2 <= wanted and taken + sizes[name] < len(part.positions)
            if is_held[name]:
                taken += sizes[name]
        if free and not taken:
            is_held[min(free, key=sizes.__getitem__)] = True
        chosen = np.array([is_held[name] for name in groups[part.positions].tolist()])
        if chosen.all():
            log.warning("Shared images link all rows of a dataset, so the validation rows' images are trained on too.")
            return None
        kept.append(replace(part, positions=part.positions[~chosen]))
        if chosen.any():
            held_out.append(replace(part, positions=part.positions[chosen], weight=1.0))
    return kept, held_out


def _random(seed: int, part: int) -> np.random.RandomState:
    return np.random.RandomState(derive_seed(seed, "validation", part) % 2**32)


def announce_shared_images(train: list[Part], validation: Dataset) -> None:
    """Warns if validation asks about images that are trained on, which shows nothing about new images."""
    trained = np.concatenate([_images_of(part)["digest"] for part in train])
    own = [_images_of(part) for part in validation.parts]
    if count := sum(len(np.unique(images["sample"][np.isin(images["digest"], trained)])) for images in own):
        log.warning(f"{count:,} of {len(validation):,} validation samples have an image that is trained on too.")


def _images_of(part: Part) -> np.ndarray:
    return part.store.images[np.isin(part.store.images["sample"], part.positions)]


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
