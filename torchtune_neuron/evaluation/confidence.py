"""Scores for label data that use the labels' probabilities: how often the likeliest is right, and how sure it is."""

import math
from collections.abc import Sequence

import numpy as np

from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.encoding.class_labels import are_mostly_among, could_be_a_label
from torchtune_neuron.data.encoding.label_tokens import LabelTokens
from torchtune_neuron.evaluation.intervals import bootstrap
from torchtune_neuron.evaluation.measures import Measures
from torchtune_neuron.evaluation.turns import Turn
from torchtune_neuron.generation.answering import Prompt
from torchtune_neuron.generation.classifying import classify
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.utils.console import log, progress
from torchtune_neuron.utils.errors import UserError

_BINS, _CONFIDENT_PERCENTS = 10, (50, 80)


def label_measures(loaded: LoadedModel, dataset: Dataset, turns: Sequence[Turn], of_file: Sequence[str]) -> Measures:
    """Classifies the turns, if their answers are labels. `of_file` has the labels that the file itself shows, if any.

    Answers that come after reasoning are not classified, since the model is not meant to give them at once.
    """
    turns = [turn for turn in turns if not turn.answered.expected.calls]
    expected = [turn.answered.expected.text for turn in turns]
    names, trained = {*of_file, *expected}, {label.strip(): label for label in loaded.labels}
    is_trained_task = are_mostly_among(names, trained) and all(map(could_be_a_label, names))
    if not (turns and (of_file or is_trained_task)) or any(turn.answered.expected.reasoning for turn in turns):
        return Measures()
    classes = sorted(names.union(trained) if is_trained_task else names)
    exchanges = (dataset[turn.sample].exchanges()[turn.number] for turn in turns)
    prompts = (Prompt(exchange.prompt.tolist(), exchange.images) for exchange in exchanges)
    try:
        labels = LabelTokens(loaded.chat_format, [trained.get(name, name) for name in classes])
        with progress(total=len(turns), desc="Classifying", unit=" answers", leave=False) as bar:
            probabilities = classify(loaded, prompts, labels, bar.update)
    except UserError as error:
        log.warning(f"The scores that need the labels' probabilities are left out. {error}")
        return Measures()
    is_right = np.array(classes, object)[probabilities.argmax(1)] == np.array(expected, object)
    measures = Measures({"labels": len(classes)})
    measures.update(confidence_measures(probabilities.max(1), is_right, np.array([turn.sample for turn in turns])))
    return measures


def confidence_measures(confidence: np.ndarray, is_right: np.ndarray, samples: np.ndarray) -> Measures:
    """Each array has an entry for each turn: the likeliest label's probability, whether it is right, and its sample."""
    measures = Measures()
    measures.add_share("classify_accuracy", is_right.tolist(), samples.tolist())
    for percent in _CONFIDENT_PERCENTS:
        surest = np.argsort(-confidence, kind="stable")[: math.ceil(len(confidence) * percent / 100)]
        measures.add_share(f"accuracy_surest_{percent}", is_right[surest].tolist(), samples[surest].tolist())

    groups = np.unique(samples, return_inverse=True)[1]  # a sample's turns are resampled together
    counts, gaps = np.bincount(groups), np.zeros((groups.max() + 1, _BINS))
    np.add.at(gaps, (groups, np.minimum(confidence * _BINS, _BINS - 1).astype(int)), is_right - confidence)

    def error(rows: np.ndarray) -> float:
        return float(np.abs(gaps[rows].sum(0)).sum() / counts[rows].sum())

    measures.add("calibration_error", error(np.arange(len(counts))), bootstrap(error, len(counts), highest=1.0))
    return measures
