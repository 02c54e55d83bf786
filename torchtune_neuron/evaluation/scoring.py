"""Scores a language model against the answers of held-out data, with the measures that those answers call for."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.encoding.class_labels import are_labels
from torchtune_neuron.evaluation.calls import call_measures, judge_calls
from torchtune_neuron.evaluation.confidence import label_measures
from torchtune_neuron.evaluation.coverage import unscored_rows
from torchtune_neuron.evaluation.fields import field_measures, judge_object
from torchtune_neuron.evaluation.intervals import bootstrap
from torchtune_neuron.evaluation.labels import Labels
from torchtune_neuron.evaluation.measures import Measures
from torchtune_neuron.evaluation.preferences import Preferences, of_policy, pairs_in, sums_by_answer
from torchtune_neuron.evaluation.turns import Turn
from torchtune_neuron.forest import Sample
from torchtune_neuron.generation import recent_features
from torchtune_neuron.generation.answering import complete
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.generation.thinking import Answered, Answerer
from torchtune_neuron.utils.console import progress

_SAMPLES_AT_ONCE, _TURNS_CHECKED_FOR_LABELS = 256, 4096
THOUGHT_TOKENS = 4096


@dataclass
class Scores:
    measures: Measures
    turns: list[Turn] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # the expected answers, if they are class labels
    has_tools: bool = False
    preferences: Preferences | None = None

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each turn's sample, and what was found about the turn. A pair's verdict goes with its turns."""
        of_pairs = self.preferences.records() if self.preferences else {}
        for sample, number, answered in self.turns:
            record = {"turn": number, **answered.record()}
            if judged := judge_object(answered):
                record |= judged.record()
            if self.has_tools:
                record |= judge_calls(answered)
            yield sample, record | of_pairs.get(sample, {})
        if not self.turns:
            yield from of_pairs.items()


@torch.no_grad()
def evaluate(
    loaded: LoadedModel,
    dataset: Dataset,
    *,
    limit: int | None = None,
    generates: bool = True,
    thought_tokens: int = THOUGHT_TOKENS,
    reference: np.ndarray | None = None,
) -> Scores:
    """Scores a model on a dataset. `reference` has its reference model's log-probabilities of the pairs' answers.

    The loss covers every trained token, except those of rejected answers. For the measures of responses, the model
    replies greedily to the turns before each trained turn, and the reply is compared with that turn.
    """
    count = min(limit or len(dataset), len(dataset))
    scores = Scores(Measures({"samples": count, **unscored_rows(dataset)}))
    log_probs, lengths = np.zeros((count, 2)), np.zeros((count, 2))  # of each sample's chosen and rejected side
    answerer = Answerer(
        loaded.chat_format,
        loaded.stop_tokens,
        lambda prompts, limits, images: complete(loaded, prompts, limits, images=images),
    )
    with progress(total=count, desc="Evaluating", unit=" samples", leave=False) as bar:
        for samples in _portions(loaded, dataset, count):
            indices = [sample.index for sample in samples]
            log_probs[indices] = sums_by_answer(loaded, samples, loaded.model)
            lengths[indices] = list(map(_lengths, samples))
            if generates:
                turns = [(sample.index, *turn) for sample in samples for turn in enumerate(sample.exchanges())]
                answers = answerer.answer([exchange for _, _, exchange in turns], thought_tokens)
                scores.turns += (Turn(*turn[:2], answered) for turn, answered in zip(turns, answers, strict=True))
            bar.update(len(samples))

    scores.measures.update(_loss_measures(-log_probs[:, 0], lengths[:, 0]))
    scores.measures.add("exact_match", None)
    if scores.turns:
        scores.labels = _labels_of(dataset, answerer)
        offers_tools = any(part.store.report.tools for part in dataset.parts)
        scores.has_tools = offers_tools or any(turn.answered.expected.calls for turn in scores.turns)
        scores.measures.update(_response_measures(scores))
        scores.measures.update(label_measures(loaded, dataset, scores.turns, scores.labels))
    if len(pairs := pairs_in(dataset, count)):
        scores.preferences = of_policy(pairs, log_probs[pairs], lengths[pairs], reference)
        scores.measures.update(scores.preferences.measures())
    if scores.turns:
        scores.measures.scores |= _counts([turn.answered for turn in scores.turns])
    return scores


def _lengths(sample: Sample) -> list[int]:
    return [sum(len(each.targets) for each in sample.sequences if each.rejected == side) for side in (False, True)]


def _loss_measures(losses: np.ndarray, lengths: np.ndarray) -> Measures:
    def loss(rows: np.ndarray) -> float:
        return float(losses[rows].sum() / lengths[rows].sum())

    measures, mean, interval = Measures(), loss(np.arange(len(losses))), bootstrap(loss, len(losses))
    measures.add("loss", mean, interval)
    perplexity, *ends = (math.exp(min(value, 700)) for value in (mean, *interval))
    measures.add("perplexity", perplexity, ends)
    return measures


def _labels_of(dataset: Dataset, answerer: Answerer) -> list[str]:
    """Returns the classes among the dataset's first answers, whatever the limit, if those look like class labels."""
    exchanges = (exchange for index in range(len(dataset)) for exchange in dataset[index].exchanges())
    expected = (
        answerer.read(each.prompt, each.answer.tolist()) for each in islice(exchanges, _TURNS_CHECKED_FOR_LABELS)
    )
    texts = [reply.text for reply in expected if not reply.calls]
    return sorted(set(texts)) if are_labels(Counter(texts)) else []


def _response_measures(scores: Scores) -> Measures:
    measures, turns = Measures(), scores.turns
    measures.add_share("exact_match", [turn.answered.is_right for turn in turns], [turn.sample for turn in turns])
    if scores.labels and (labelled := [turn.answered for turn in turns if not turn.answered.expected.calls]):
        labels, count = (
            Labels([each.expected.text for each in labelled], list(map(_label_given, labelled))),
            len(labelled),
        )
        measures.add("macro_f1", labels.macro_f1(np.arange(count)), bootstrap(labels.macro_f1, count, highest=1.0))
        measures.scores |= {"worst_classes": labels.worst_classes(), "confusions": labels.confusions()}
    measures.update(field_measures(turns))
    if scores.has_tools:
        measures.update(call_measures(turns))
    return measures


def _label_given(answered: Answered) -> str:
    return (answered.expected if answered.is_right else answered.generated).text


def _counts(answers: list[Answered]) -> dict[str, int]:
    cut_off = [answer.generated for answer in answers if answer.is_cut_off]
    in_thought = sum(reply.answer is None for reply in cut_off)
    return {"replies": len(answers), "cut_off": len(cut_off), "cut_off_in_thought": in_thought}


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
