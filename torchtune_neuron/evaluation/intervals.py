"""95% confidence intervals: how far a score could move on other rows from the same source."""

import math
from collections.abc import Callable

import numpy as np

_Z, _RESAMPLES = 1.959964, 400


def wilson(right: float, count: int) -> list[float]:
    """Returns the interval of a proportion (Wilson 1927), which stays valid near 0 and 1."""
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, middle - half), min(1.0, middle + half)]


def bootstrap(score: Callable[[np.ndarray], float], count: int, highest: float = math.inf) -> list[float]:
    """Returns the interval of `score`, a function of row indices, from its spread over resampled rows."""
    random = np.random.RandomState(0)
    spread = float(np.std([score(random.randint(count, size=count)) for _ in range(_RESAMPLES)]))
    value = score(np.arange(count))
    if highest == 1 and not spread:  # every row is right or every row is wrong, so all resamples agree
        return wilson(value * count, count)
    return [max(0.0, value - _Z * spread), min(highest, value + _Z * spread)]


def of_mean(mean: float, values: np.ndarray) -> list[float]:
    """Returns the interval of a mean of any sign, from the standard error of the independent values behind it."""
    half = _Z * float(values.std(ddof=1)) / math.sqrt(len(values))
    return [mean - half, mean + half]
