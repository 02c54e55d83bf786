"""Scores for answers that are class labels: macro F1, the worst classes and the most common confusions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

_LISTED = 5


class Labels:
    """The classes are the expected answers. Any other answer is a miss for its row's class, and belongs to no class."""

    def __init__(self, expected: Sequence[str], generated: Sequence[str]) -> None:
        self._pairs, self._names = list(zip(expected, generated, strict=True)), sorted(set(expected))
        numbers = {name: number for number, name in enumerate(self._names)}
        self._expected, self._generated = np.array([[numbers.get(x, len(numbers)) for x in xs] for xs in self._pairs]).T

    def macro_f1(self, rows: np.ndarray) -> float:
        right, expected, generated = self._counts(rows)
        return float(np.mean(2 * right[expected > 0] / (expected + generated)[expected > 0]))

    def worst_classes(self) -> list[dict[str, Any]]:
        counts = zip(self._names, *self._counts(np.arange(len(self._pairs))).tolist(), strict=True)
        classes: list[dict[str, Any]] = [
            {"label": name, "f1": 2 * right / (expected + generated), "right": right, "rows": expected}
            for name, right, expected, generated in counts
        ]
        return sorted((entry for entry in classes if entry["f1"] < 1), key=lambda entry: (entry["f1"], -entry["rows"]))[
            :_LISTED
        ]

    def confusions(self) -> list[dict[str, Any]]:
        wrong = Counter(pair for pair in self._pairs if pair[0] != pair[1])
        return [{"expected": a, "generated": b, "rows": count} for (a, b), count in wrong.most_common(_LISTED)]

    def _counts(self, rows: np.ndarray) -> np.ndarray:
        """Counts, for each class, how often it was predicted correctly, expected and generated."""
        expected, generated, size = self._expected[rows], self._generated[rows], len(self._names)
        found = (expected[expected == generated], expected, generated)
        return np.stack([np.bincount(classes, minlength=size)[:size] for classes in found])
