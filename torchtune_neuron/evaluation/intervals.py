"""95% confidence intervals: how far a score could move on other rows from the same source."""

import math
from collections.abc import Callable, Sequence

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


def share(outcomes: Sequence[bool], samples: Sequence[int] | None = None) -> tuple[float, list[float]]:
    """Returns the share of true outcomes and its interval. A sample's outcomes are resampled together."""
    groups = np.arange(len(outcomes)) if samples is None else np.unique(samples, return_inverse=True)[1]
    counts, right = np.bincount(groups), np.bincount(groups, outcomes)

    def fraction(rows: np.ndarray) -> float:
        return float(right[rows].sum() / counts[rows].sum())

    interval = bootstrap(fraction, len(counts), highest=1.0) if counts.max() > 1 else wilson(right.sum(), len(counts))
    return fraction(np.arange(len(counts))), list(map(float, interval))


def of_mean(mean: float, values: np.ndarray) -> list[float]:
    """Returns the interval of a mean of any sign, from the standard error of the independent values behind it."""
    if np.isin(values, (0, 1)).all():
        return wilson(float(values.sum()), len(values))
    half = _Z * float(values.std(ddof=1)) / math.sqrt(len(values))
    return [mean - half, mean + half]
