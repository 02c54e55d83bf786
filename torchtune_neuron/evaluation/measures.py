"""A set of scores with their confidence intervals, in the form that `tune eval --json` prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torchtune_neuron.evaluation.intervals import share


@dataclass
class Measures:
    scores: dict[str, Any] = field(default_factory=dict)
    intervals: dict[str, list[float]] = field(default_factory=dict)

    def add(self, name: str, value: Any, interval: list[float] | None = None) -> None:
        self.scores[name] = value
        if interval:
            self.intervals[name] = interval

    def add_share(self, name: str, outcomes: Sequence[bool], samples: Sequence[int] | None = None) -> None:
        """Adds the share of true outcomes, if there are any outcomes. `samples` says which sample each comes from."""
        if len(outcomes):
            self.add(name, *share(outcomes, samples))

    def update(self, other: "Measures") -> None:
        self.scores |= other.scores
        self.intervals |= other.intervals

    def summary(self) -> dict[str, Any]:
        return self.scores | ({"intervals": self.intervals} if self.intervals else {})
