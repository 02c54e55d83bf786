"""Chooses each step's samples, as a pure function of the data, the seed and the step's number."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from torchtune_neuron.config import Config
from torchtune_neuron.data.batches import Batch, Place
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.image_groups import regrouped
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed

LARGEST_DEFAULT_BATCH = 64
MAX_STEPS = 10_000_000
MAX_REPEATS = 50_000_000  # a limit on the samples that dataset weights add to an epoch


class StoredBatches:
    """The `Batches` of a dataset that is tokenized in advance."""

    has_fixed_indices = True

    def __init__(self, dataset: Dataset, config: Config) -> None:
        self.dataset, self._config = dataset, config
        self._epoch = lru_cache(maxsize=1)(self._plan_epoch)
        if (repeats := sum(max(0, part.weight - 1) * len(part.positions) for part in dataset.parts)) > MAX_REPEATS:
            raise UserError(
                f"A dataset's weight repeats {repeats:.3g} samples per epoch, and the limit is {MAX_REPEATS:,}. "
                "Lower the weight, and raise epochs."
            )
        self._steps_before = self._epoch_starts()
        self.total_steps = min(self._steps_before[-1], config.max_steps or self._steps_before[-1])
        self.epochs = len(self._steps_before) - 1
        self.sample_count = len(dataset)
        self.description = f"{len(dataset):,} samples"

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def samples(self, indices: np.ndarray) -> list[Sample]:
        return self.dataset.samples(indices)

    def batch(self, step: int) -> Batch:
        epoch = bisect_left(self._steps_before, step) - 1
        samples = self._epoch(epoch)[step - self._steps_before[epoch] - 1]
        return Batch(step, epoch, samples, ends_epoch=step == self._steps_before[epoch + 1])

    def spread(self, count: int) -> list[Batch]:
        """Returns about `count` batches from all over the first epoch, including its last, which may be short."""
        steps = min(self.total_steps, self._steps_before[1])
        return [self.batch(step) for step in np.unique(np.linspace(1, steps, count).round().astype(int)).tolist()]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, range(1, self.total_steps + 1))

    def place(self, step: int) -> Place | None:
        return None

    def seek(self, step: int, place: Place | None) -> None:
        """Does nothing, since any step can be read directly."""

    def announce(self) -> None:
        """Does nothing, since the rows were reported when they were tokenized."""

    def _epoch_starts(self) -> Sequence[int]:
        """Returns the number of steps before each epoch, and the number after the last epoch."""
        config, first = self._config, len(self._epoch(0))
        epochs, max_steps = config.epochs or (math.inf if config.max_steps else 1), config.max_steps or math.inf
        if (steps := min(epochs * first, max_steps)) > MAX_STEPS:
            key = "max_steps" if steps == max_steps else "epochs"
            raise UserError(f"The run would take {steps:,} steps, and the limit is {MAX_STEPS:,}. Lower {key}.")
        if not config.global_batch_tokens:  # every epoch has as many steps as the first
            return range(0, int(steps) + first, first)
        starts = [0]
        while len(starts) <= epochs and starts[-1] < max_steps:
            starts.append(starts[-1] + len(self._epoch(len(starts) - 1)))
        return starts

    def _plan_epoch(self, epoch: int) -> list[np.ndarray]:
        # NumPy promises that RandomState draws the same in every release; its newer generators may change.
        random = np.random.RandomState(derive_seed(self._config.seed, "epoch", epoch) % 2**32)
        chosen = []
        for start, part in zip(self.dataset.starts, self.dataset.parts, strict=False):
            size = len(part.positions)
            repeats, extra = divmod(max(1, round(part.weight * size)), size)
            chosen += [np.tile(start + np.arange(size), repeats), start + np.sort(random.permutation(size)[:extra])]
        order = np.concatenate(chosen)
        order = random.permutation(order) if self._config.shuffle else order
        if self._config.shuffle and self.dataset.has_images:
            order = order[regrouped(self.dataset.first_images[order].tolist(), random)]
        batches = cut_into_batches(self.dataset, order, self._config)
        ends_short = self._config.global_batch_tokens or len(batches[-1]) < len(batches[0])
        if self._config.drop_last and ends_short and len(batches) > 1:
            batches.pop()
        return batches[: self._config.max_steps_per_epoch]


def cut_into_batches(dataset: Dataset, order: np.ndarray, config: Config) -> list[np.ndarray]:
    """Cuts a list of sample indices into batches, of which the last may be short.

    With `global_batch_tokens`, a batch has as many samples as fit, and at least one.
    """
    if not config.global_batch_tokens:
        size = config.global_batch_size or LARGEST_DEFAULT_BATCH
        return [order[start : start + size] for start in range(0, len(order), size)]
    before = np.concatenate([[0], np.cumsum(dataset.tokens[order], dtype=np.int64)])
    batches, start = [], 0
    while start < len(order):
        end = max(start + 1, int(np.searchsorted(before, before[start] + config.global_batch_tokens, "right")) - 1)
        batches.append(order[start:end])
        start = end
    return batches
