"""Parses a split's name and slice, such as `train[:1000]`, and chooses the split to use as held-out data."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.utils.errors import UserError

_SLICE = re.compile(r"(\w*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
# The names of each kind of split. If a dataset has two of one kind, the earlier name wins.
TRAINING = ("train", "training")
VALIDATION = ("validation", "valid", "val", "dev", "eval", "evaluation")
TEST = ("test", "testing", "holdout", "heldout")


class HeldOut(NamedTuple):
    """A purpose for held-out data (validation or scoring), with the splits that suit it."""

    key: str  # the config key to name in messages
    words: tuple[str, ...]  # the names of suitable splits, the best first

    def choose(self, source: object, splits: Collection[str]) -> str:
        for word in self.words:
            named = [name for name in splits if name.lower() == word]
            named = named or [name for name in splits if word in re.findall("[a-z]+", name.lower())]
            if len(named) > 1:
                raise UserError(f"{source} has the splits {', '.join(named)}. Choose one: {self.key}.split={named[0]}.")
            if named:
                return named[0]
        first = next(iter(splits))
        if len(splits) == 1 and not set(re.findall("[a-z]+", first.lower())) & set(TRAINING):
            return first
        raise UserError(
            f"{source} has no test or validation split, only {', '.join(splits)}, and a score on training data "
            f"overrates a model. Give other data, or name the split to use it anyway: {self.key}.split={first}."
        )


FOR_VALIDATION, FOR_SCORING = HeldOut("dataset_val", VALIDATION + TEST), HeldOut("dataset", TEST + VALIDATION)


def sliced_split(section: DatasetSection) -> tuple[Any, ...]:
    """Returns a split's name, and the two bounds of its slice as text (None where one is missing)."""
    if not (sliced := _SLICE.fullmatch((section.split or "").replace(" ", ""))):
        raise UserError(f"Cannot read split '{section.split}'. Write it like train, train[:1000] or train[90%:].")
    if section.streaming and not all(bound.isdecimal() for bound in filter(None, sliced.groups()[1:])):
        raise UserError(f"A stream's length is unknown, so '{section.split}' must count rows from the start.")
    return sliced.groups()


def row_number(bound: str, total: int) -> int:
    return round(total * int(bound[:-1]) / 100) if bound.endswith("%") else int(bound)


def row_bounds(bounds: list[str | None]) -> tuple[int | None, int | None]:
    """Returns the start and stop of a stream's slice as row numbers."""
    start, stop = bounds or (None, None)
    return int(start) if start else None, int(stop) if stop else None


def rows_within(rows: float, bounds: list[str | None]) -> float:
    """Returns how many of a stream's `rows` are within its slice, and at least 1."""
    start, stop = bounds or (None, None)
    return max(1, min(rows, int(stop) if stop else rows) - int(start or 0))
