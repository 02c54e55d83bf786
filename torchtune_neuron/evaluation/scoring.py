"""Loss, perplexity, exact match and the scores of labels, on held-out data."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchtune_neuron.console import progress
from torchtune_neuron.data import Sample
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.passes import cut_into_passes
from torchtune_neuron.evaluation.intervals import bootstrap, wilson
from torchtune_neuron.evaluation.labels import Labels, are_labels
from torchtune_neuron.generation.answering import complete, on_device, text_of
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.generation.sampler import TOKENS_PER_PASS

_SAMPLES_AT_ONCE, _SAMPLES_THAT_TELL_LABELS = 256, 4096
_JSON_START = re.compile(r"[{\[]")


@dataclass
class Scores:
    losses: np.ndarray  # summed over each sample
    trained: np.ndarray  # each sample's tokens
    answers: list[dict[str, Any]] = field(default_factory=list)
    has_labels: bool = False

    def summary(self) -> dict[str, Any]:
        def loss(rows: np.ndarray) -> float:
            return float(self.losses[rows].sum() / self.trained[rows].sum())

        count, right = len(self.losses), sum(answer["match"] for answer in self.answers)
        scores: dict[str, Any] = {"samples": count, "loss": loss(np.arange(count))}
        intervals = {"loss": bootstrap(loss, count)}
        scores["perplexity"], *intervals["perplexity"] = (
            math.exp(min(each, 700)) for each in (scores["loss"], *intervals["loss"])
        )
        scores["exact_match"] = right / len(self.answers) if self.answers else None
        if self.answers:
            intervals["exact_match"] = wilson(right, len(self.answers))
        if self.answers and self.has_labels:
            generated = [each["expected" if each["match"] else "generated"] for each in self.answers]
            labels = Labels([each["expected"] for each in self.answers], generated)
            scores["macro_f1"] = labels.macro_f1(np.arange(len(generated)))
            intervals["macro_f1"] = bootstrap(labels.macro_f1, len(generated), highest=1.0)
            scores |= {"worst_classes": labels.worst_classes(), "confusions": labels.confusions()}
        return scores | {"intervals": intervals}


@torch.no_grad()
def evaluate(loaded: LoadedModel, dataset: Dataset, *, limit: int | None = None, generates: bool = True) -> Scores:
    """Scores a model on a dataset.

    The loss covers every trained token. Exact match compares each chat's last answer with a greedy one.
    """
    count = min(limit or len(dataset), len(dataset))
    scores = Scores(np.zeros(count), dataset.trained[:count])
    with progress(total=count, desc="Evaluating", unit=" samples", leave=False) as bar:
        for start in range(0, count, _SAMPLES_AT_ONCE):
            samples = [dataset[index] for index in range(start, min(start + _SAMPLES_AT_ONCE, count))]
            for group in cut_into_passes(samples, TOKENS_PER_PASS):
                forest = on_device(loaded, group)
                indices, sums = forest.samples.cpu(), forest.sum_by_answer(loaded.model(forest)).sum(1).cpu()
                scores.losses[indices[indices >= 0].numpy()] = -sums[indices >= 0].numpy()
            if generates:
                scores.answers += _answers(loaded, samples, dataset)
            bar.update(len(samples))
    scores.answers.sort(key=lambda answer: answer["row"])
    exchanges = (dataset[index].last_exchange() for index in range(min(len(dataset), _SAMPLES_THAT_TELL_LABELS)))
    scores.has_labels = are_labels([text_of(loaded, each[1].tolist()).strip() for each in exchanges if each])
    return scores


def _answers(loaded: LoadedModel, samples: list[Sample], dataset: Dataset) -> list[dict[str, Any]]:
    rows, prompts, expected = [], [], []
    for sample in samples:
        if exchange := sample.last_exchange():
            rows.append(int(dataset.rows[sample.index]))
            prompts.append(exchange[0].tolist())
            expected.append(exchange[1].tolist())
    # An answer far longer than the expected one cannot equal it, however its JSON is spaced.
    generated = [each.tokens for each in complete(loaded, prompts, [2 * len(each) + 8 for each in expected])]

    def text(tokens: list[int]) -> str:
        return text_of(loaded, tokens).strip()

    texts = zip(rows, map(text, expected), map(text, generated), strict=True)
    return [{"row": row, "expected": a, "generated": b, "match": as_values(a) == as_values(b)} for row, a, b in texts]


def as_values(text: str) -> list[str]:
    """The text with each JSON object or array in one spelling, which covers every family's tool calls."""
    decoder = json.JSONDecoder(
        parse_float=lambda digits: int(value) if (value := float(digits)).is_integer() else value
    )
    parts, done, position = [], 0, 0
    while found := _JSON_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, found.start())
        except ValueError:
            position = found.end()
            continue
        except RecursionError:
            break
        parts += [text[done : found.start()].strip(), json.dumps(value, sort_keys=True)]
        done = position
    return [*parts, text[done:].strip()]
