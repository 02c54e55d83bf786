"""What a run asks of its training data, whether that is stored or streamed."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchtune_neuron.forest.sample import Sample

Place = dict[str, Any]  # where reading stands, as a checkpoint stores it


class Batch(NamedTuple):
    step: int  # from 1
    epoch: int  # from 0
    samples: np.ndarray  # their indices
    ends_epoch: bool


class Batches(Protocol):
    """The samples of each step. They depend only on the data, the seed and the step's number."""

    total_steps: int
    epochs: int
    sample_count: int  # every sample's index lies below it
    has_fixed_indices: bool  # a sample has one index for the whole run; if not, samples are numbered as they are read
    description: str  # for a model card, such as "1,200 samples"

    @property
    def fingerprint(self) -> str:
        """Changes when the data does."""

    def batch(self, step: int) -> Batch: ...

    def samples(self, indices: np.ndarray) -> list[Sample]:
        """The samples of a batch. Without fixed indices, it must be the latest batch."""

    def __iter__(self) -> Iterator[Batch]: ...

    def spread(self, count: int) -> list[Batch]:
        """About `count` typical batches to plan by, with indices into `Data.train`."""

    def place(self, step: int) -> Place | None:
        """Where reading stood after `step`, or None if the step's number says it all."""

    def seek(self, step: int, place: Place | None) -> None:
        """Prepares to read the steps after `step`. `place` is what `place(step)` gave."""

    def announce(self) -> None:
        """Logs the rows that were dropped or changed, if that was not known before training."""
