"""A row's weight, and the two ways in which a weight or a label keeps a row out of training."""

from typing import Any

from torchtune_neuron.data.shapes.cells import as_number, shown
from torchtune_neuron.data.shapes.column_names import ignore_override, overrides


class LeftOut(Exception):
    """The row's own weight or label says not to train it. The row is counted, but does not count as lost."""


class Refused(Exception):
    """A problem with a whole column, which `on_bad_row=skip` must not skip. The catcher adds the file and line."""


def read_weight(value: Any, column: str, key: str, *, is_declared: bool) -> float:
    """Returns a row's loss weight.

    A value above 1 may be a physical weight, so it is refused unless the column `is_declared` to be a loss weight.
    """
    weight = as_number(value)
    if weight is None or not 0 <= weight < 1e6:
        raise Refused(
            f"'{column}' is {shown(value)}, but a row's weight must be a number of at least 0. If the column means "
            f"something else, ignore it with {ignore_override(key, column)}."
        )
    if weight > 1 and not is_declared:
        raise Refused(
            f"'{column}' is {weight:g}. To scale the row's loss by it, set {overrides(f'{key}.columns', weight=column)}"
            f". If the column means something else, ignore it with {ignore_override(key, column)}."
        )
    return weight
