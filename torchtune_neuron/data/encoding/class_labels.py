"""Recognises data whose answers are class labels."""

from collections.abc import Collection, Mapping

MOST_LABELS = 1000
_LONGEST_LABEL, _FEWEST_REPEATS = 80, 1.5


def could_be_a_label(answer: str) -> bool:
    return len(answer) <= _LONGEST_LABEL and "\n" not in answer.strip()


def are_labels(counts: Mapping[str, int]) -> bool:
    """Whether answers that occur this often look like class labels: short single lines that repeat."""
    return all(map(could_be_a_label, counts)) and 1 < len(counts) <= sum(counts.values()) / _FEWEST_REPEATS


def are_mostly_among(answers: Collection[str], labels: Collection[str]) -> bool:
    """Whether more than half of these distinct answers are known labels, which suggests the same task."""
    return 2 * len(set(answers).intersection(labels)) > len(answers)
