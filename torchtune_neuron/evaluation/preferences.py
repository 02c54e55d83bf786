"""Scores for preference pairs: how often a policy or a reward model ranks the chosen answer above the rejected one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.evaluation.measures import Measures
from torchtune_neuron.forest import Forest, Sample
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.generation.answering import on_device
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.generation.sampler import TOKENS_PER_PASS
from torchtune_neuron.modules import TargetLogits
from torchtune_neuron.utils.console import progress

_PAIRS_AT_ONCE = 256


class Preferences(NamedTuple):
    """For each pair, by how much the chosen answer wins. As in training's validation, a tie counts as wrong."""

    samples: np.ndarray
    compared_by: str
    margins: np.ndarray
    likelihood_margins: np.ndarray | None = None  # in mean log-probability per token, for a policy

    def measures(self) -> Measures:
        measures = Measures()
        measures.add_share("preference_accuracy", (self.margins > 0).tolist())
        measures.add("preference_by", self.compared_by)
        if self.likelihood_margins is not None:
            measures.add_share("likelihood_accuracy", (self.likelihood_margins > 0).tolist())
        return measures

    def records(self) -> dict[int, dict[str, Any]]:
        pairs = zip(self.samples.tolist(), self.margins.tolist(), strict=True)
        return {sample: {"prefers_chosen": margin > 0, "preference_margin": margin} for sample, margin in pairs}


def pairs_in(dataset: Dataset, limit: int | None) -> np.ndarray:
    """Returns the indices of the pairs among the first samples."""
    several = np.flatnonzero(dataset.sequences[:limit] > 1)
    return several[[any(sequence.rejected for sequence in dataset[index].sequences) for index in several]]


def of_policy(
    samples: np.ndarray, log_probs: np.ndarray, lengths: np.ndarray, reference: np.ndarray | None
) -> Preferences:
    """Each array is [pairs, 2], with the chosen answer first. `reference` is the reference model's `log_probs`."""
    by_likelihood = _margins(log_probs / lengths)
    if reference is None:
        return Preferences(samples, "likelihood", by_likelihood, by_likelihood)
    return Preferences(samples, "reference", _margins(log_probs - reference), by_likelihood)


def of_reward_model(loaded: LoadedModel, dataset: Dataset, limit: int | None) -> Preferences:
    samples = pairs_in(dataset, limit)
    scores = _of_pairs(loaded, dataset, samples, lambda forest: loaded.model(forest, TargetLogits.scores))
    return Preferences(samples, "score", _margins(scores))


def reference_log_probs(reference: LoadedModel, dataset: Dataset, limit: int | None) -> np.ndarray:
    return _of_pairs(reference, dataset, pairs_in(dataset, limit), reference.model)


@torch.no_grad()
def sums_by_answer(loaded: LoadedModel, samples: Sequence[Sample], values: Callable[[Forest], Tensor]) -> np.ndarray:
    """Returns [samples, 2]: the sum of a value for each target, over each sample's chosen and its rejected side."""
    sums: dict[int, list[float]] = {}
    for group in cut_into_passes(samples, TOKENS_PER_PASS):
        forest = on_device(loaded, group)
        sums |= zip(forest.samples.tolist(), forest.sum_by_answer(values(forest)).tolist(), strict=True)
    return np.array([sums[sample.index] for sample in samples])


def _of_pairs(
    loaded: LoadedModel, dataset: Dataset, indices: np.ndarray, values: Callable[[Forest], Tensor]
) -> np.ndarray:
    portions = np.split(indices, range(_PAIRS_AT_ONCE, len(indices), _PAIRS_AT_ONCE))
    read = partial(sums_by_answer, loaded, values=values)
    return np.concatenate([read(dataset.samples(each)) for each in progress(portions, desc="Pairs", leave=False)])


def _margins(scores: np.ndarray) -> np.ndarray:
    return np.asarray(scores[:, 0] - scores[:, 1])
