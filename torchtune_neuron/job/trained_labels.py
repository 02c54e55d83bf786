"""Decides which class labels are saved with a trained model, as the default for `classify`."""

from collections import Counter

from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.data.dataset import Data
from torchtune_neuron.data.encoding.class_labels import MOST_LABELS, are_labels, are_mostly_among
from torchtune_neuron.utils.redaction import secret_in


def trained_labels(data: Data, earlier: Prompting) -> list[str]:
    """Returns the data's answers if they are labels, with those of the earlier stage if this one has the same task."""
    kind, reports = data.train.kind, [part.store.report for part in data.train.parts]
    if kind.name == "scored pairs" or any(report.answers is None for report in reports):
        return []
    written, counts = sum((Counter(report.answers) for report in reports), Counter[str]()), Counter[str]()
    spellings: dict[str, str] = {}
    for answer, count in written.most_common():  # a label keeps the white space that it most often has around it
        counts[answer.strip()] += count
        spellings.setdefault(answer.strip(), answer)
    # A stream's later rows may have more labels, and the reference answers of rewards need not be whole responses.
    is_complete = not kind.only_prompts and all(report.estimated_rows is None for report in reports)
    known = {label.strip(): label for label in earlier.labels}
    if data.chat_format.system_prompt == earlier.system_prompt and are_mostly_among(counts, known):
        spellings = spellings | known if kind.only_prompts else known | spellings
    elif not (is_complete and are_labels(counts)):
        return []
    labels = sorted(spellings.values())
    return labels if len(labels) <= MOST_LABELS and not any(map(secret_in, labels)) else []
