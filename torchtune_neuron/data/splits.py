"""A split's name and slice, such as `train[:1000]`."""

import re
from typing import Any

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.errors import UserError

_SLICE = re.compile(r"(\w*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")


def sliced_split(section: DatasetSection) -> tuple[Any, ...]:
    """A split's name, and the two bounds of its slice as they are written."""
    if not (sliced := _SLICE.fullmatch((section.split or "").replace(" ", ""))):
        raise UserError(f"Cannot read split '{section.split}'. Write it like train, train[:1000] or train[90%:].")
    if section.streaming and not all(each.isdecimal() for each in filter(None, sliced.groups()[1:])):
        raise UserError(f"A stream's length is unknown, so '{section.split}' must count rows from the start.")
    return sliced.groups()


def rows_within(rows: float, bounds: list[str | None]) -> float:
    start, stop = bounds or (None, None)
    return max(1, min(rows, int(stop) if stop else rows) - int(start or 0))
