"""The interface between a run and its training data, whether the data is tokenized in advance or streamed."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from torchtune_neuron.forest.sample import Sample

Place = dict[str, Any]  # a read position, as a checkpoint stores it


class Batch(NamedTuple):
    step: int  # from 1
    epoch: int  # from 0
    samples: np.ndarray  # the samples' indices
    ends_epoch: bool


class Batches(Protocol):
    """The samples of each step. They depend only on the data, the seed and the step's number."""

    total_steps: int
    epochs: int
    sample_count: int  # an upper bound on sample indices
    # Whether a sample keeps one index for the whole run; otherwise samples are numbered as they are read.
    has_fixed_indices: bool
    description: str  # for a model card, such as "1,200 samples"

    @property
    def fingerprint(self) -> str:
        """A hash that changes when the data does."""

    def batch(self, step: int) -> Batch: ...

    def samples(self, indices: np.ndarray) -> list[Sample]:
        """Returns the samples of a batch. Without fixed indices, only the latest batch is available."""

    def __iter__(self) -> Iterator[Batch]: ...

    def spread(self, count: int) -> list[Batch]:
        """Returns about `count` typical batches for planning. Their indices refer to `Data.train`."""

    def place(self, step: int) -> Place | None:
        """Returns the read position after `step`, or None if the step's number determines it."""

    def seek(self, step: int, place: Place | None) -> None:
        """Prepares to read the steps after `step`. `place` is the result of an earlier `place(step)`."""

    def announce(self) -> None:
        """Logs the rows that were dropped or changed, if that was not known before training."""
