"""Computes loss, perplexity, exact match and label scores on held-out data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.evaluation.coverage import unscored_rows
from torchtune_neuron.evaluation.intervals import bootstrap, wilson
from torchtune_neuron.evaluation.labels import Labels, are_labels
from torchtune_neuron.forest import Sample
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.generation import recent_features
from torchtune_neuron.generation.answering import complete, on_device
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.generation.sampler import TOKENS_PER_PASS
from torchtune_neuron.generation.thinking import Answered, Answerer
from torchtune_neuron.utils.console import progress

_SAMPLES_AT_ONCE, _TURNS_CHECKED_FOR_LABELS = 256, 4096
THOUGHT_TOKENS = 4096


class Turn(NamedTuple):
    sample: int
    row: int
    number: int  # among its row's scored turns, from 0
    answered: Answered

    def record(self) -> dict[str, Any]:
        return {"row": self.row, "turn": self.number, **self.answered.record()}


@dataclass
class Scores:
    losses: np.ndarray  # summed over each sample
    trained: np.ndarray  # each sample's number of trained tokens
    unscored: dict[str, int] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    has_labels: bool = False

    def summary(self) -> dict[str, Any]:
        def loss(rows: np.ndarray) -> float:
            return float(self.losses[rows].sum() / self.trained[rows].sum())

        count = len(self.losses)
        scores: dict[str, Any] = {"samples": count, **self.unscored, "loss": loss(np.arange(count))}
        intervals = {"loss": bootstrap(loss, count)}
        scores["perplexity"], *intervals["perplexity"] = (
            math.exp(min(value, 700)) for value in (scores["loss"], *intervals["loss"])
        )
        scores["exact_match"] = None
        answers = [turn.answered for turn in self.turns]
        if answers:
            scores["exact_match"], intervals["exact_match"] = self._exact_match()
        if self.has_labels and (labelled := [answer for answer in answers if not answer.expected.calls]):
            labels = Labels([answer.expected.text for answer in labelled], list(map(_label_given, labelled)))
            scores["macro_f1"] = labels.macro_f1(np.arange(len(labelled)))
            intervals["macro_f1"] = bootstrap(labels.macro_f1, len(labelled), highest=1.0)
            scores |= {"worst_classes": labels.worst_classes(), "confusions": labels.confusions()}
        if answers:
            cut_off = [answer.generated for answer in answers if answer.is_cut_off]
            scores |= {"replies": len(answers), "cut_off": len(cut_off)}
            scores["cut_off_in_thought"] = sum(reply.answer is None for reply in cut_off)
        return scores | {"intervals": intervals}

    def _exact_match(self) -> tuple[float, list[float]]:
        """Returns the fraction of correct turns and its interval. Turns are correlated, so chats are resampled."""
        chats = np.unique([turn.sample for turn in self.turns], return_inverse=True)[1]
        turns, right = np.bincount(chats), np.bincount(chats, [turn.answered.is_right for turn in self.turns])

        def fraction(rows: np.ndarray) -> float:
            return float(right[rows].sum() / turns[rows].sum())

        interval = bootstrap(fraction, len(turns), highest=1.0) if turns.max() > 1 else wilson(right.sum(), len(turns))
        return fraction(np.arange(len(turns))), list(map(float, interval))


def _label_given(answered: Answered) -> str:
    return (answered.expected if answered.is_right else answered.generated).text


def _portions(loaded: LoadedModel, dataset: Dataset, count: int) -> Iterator[list[Sample]]:
    """Yields the first samples in portions, each so small that its images' features are still kept for its answers."""
    vision = loaded.model.architecture.vision
    token_bytes = vision.feature_width * loaded.model.layer_dtype.itemsize if vision else 0
    samples: list[Sample] = []
    sizes: dict[str, int] = {}  # of each image's features
    for sample in (dataset[index] for index in range(count)):
        own = {each.image.key: each.image.tokens * token_bytes for seq in sample.sequences for each in seq.images}
        if len(samples) == _SAMPLES_AT_ONCE or (sizes and sum((sizes | own).values()) > recent_features.MOST_BYTES):
            yield samples
            samples, sizes = [], {}
        samples.append(sample)
        sizes |= own
    if samples:
        yield samples


@torch.no_grad()
def evaluate(
    loaded: LoadedModel,
    dataset: Dataset,
    *,
    limit: int | None = None,
    generates: bool = True,
    thought_tokens: int = THOUGHT_TOKENS,
) -> Scores:
    """Scores a model on a dataset.

    The loss covers every trained token. For exact match, the model replies greedily to the turns before each trained
    turn, and the reply's answer and tool calls are compared with that turn's.
    """
    count = min(limit or len(dataset), len(dataset))
    scores = Scores(np.zeros(count), dataset.trained[:count], unscored_rows(dataset))
    answerer = Answerer(
        loaded.chat_format,
        loaded.stop_tokens,
        lambda prompts, limits, images: complete(loaded, prompts, limits, images=images),
    )
    with progress(total=count, desc="Evaluating", unit=" samples", leave=False) as bar:
        for samples in _portions(loaded, dataset, count):
            for group in cut_into_passes(samples, TOKENS_PER_PASS):
                forest = on_device(loaded, group)
                indices, sums = forest.samples.cpu(), forest.sum_by_answer(loaded.model(forest)).sum(1).cpu()
                scores.losses[indices[indices >= 0].numpy()] = -sums[indices >= 0].numpy()
            if generates:
                turns = [(sample.index, *turn) for sample in samples for turn in enumerate(sample.exchanges())]
                answers = answerer.answer([exchange for _, _, exchange in turns], thought_tokens)
                for (index, number, _), answered in zip(turns, answers, strict=True):
                    scores.turns.append(Turn(index, int(dataset.rows[index]), number, answered))
            bar.update(len(samples))
    scores.turns.sort(key=lambda turn: turn.row)
    if scores.turns:
        exchanges = (exchange for index in range(len(dataset)) for exchange in dataset[index].exchanges())
        checked = islice(exchanges, _TURNS_CHECKED_FOR_LABELS)
        expected = (answerer.read(exchange.prompt, exchange.answer.tolist()) for exchange in checked)
        scores.has_labels = are_labels([reply.text for reply in expected if not reply.calls])
    return scores
