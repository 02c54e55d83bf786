"""95% intervals: how far a score could move with other rows from the same source."""

import math
from collections.abc import Callable

import numpy as np

_Z, _RESAMPLES = 1.959964, 400


def wilson(right: float, count: int) -> list[float]:
    """The interval of a share (Wilson 1927), which holds near 0 and 1 too."""
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, middle - half), min(1.0, middle + half)]


def bootstrap(score: Callable[[np.ndarray], float], count: int, highest: float = math.inf) -> list[float]:
    """The interval of a score that is a function of rows' indices, from its spread over resampled rows."""
    random = np.random.RandomState(0)
    spread = float(np.std([score(random.randint(count, size=count)) for _ in range(_RESAMPLES)]))
    value = score(np.arange(count))
    if highest == 1 and not spread:  # all rows are right, or none, and no resample differs
        return wilson(value * count, count)
    return [max(0.0, value - _Z * spread), min(highest, value + _Z * spread)]
