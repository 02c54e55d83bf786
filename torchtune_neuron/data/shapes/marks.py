"""What a row says about itself: its weight, and the label that marks its answer as good or bad."""

import hashlib
from typing import Any, NamedTuple, TypedDict

from torchtune_neuron.data.shapes.cells import as_truth, shown
from torchtune_neuron.data.shapes.column_names import ignoring, overrides

_GOOD_WORDS = {"y", "good", "chosen", "correct", "desirable", "thumbs_up"}
_BAD_WORDS = {"n", "bad", "rejected", "incorrect", "wrong", "undesirable", "thumbs_down"}
_MOST_CLASSES = 200
_MISLABELLED_SHARE = 0.05  # of a class's rows, which do not stop it from being one


class LeftOut(Exception):
    """A row whose own mark says not to train it. It is counted, but not as lost."""


class Refused(Exception):
    """A fault of a whole column, which `on_bad_row=skip` must not skip. Whoever catches it adds the place."""


class Label(NamedTuple):
    value: Any
    column: str
    key: str  # its dataset's
    is_verdict: bool  # whether the column is known to tell good answers from bad ones, and so to hold no class

    @property
    def remedies(self) -> str:
        return (
            f"If it is a class, ignore it with {ignoring(self.key, self.column)}. If it marks bad answers, the kto "
            f"recipe learns from them, and {overrides(f'{self.key}.columns', label=self.column)} leaves them out."
        )


class LabelCounts(TypedDict):
    """What tells, over many rows, whether labels are classes or verdicts. It is stored as JSON."""

    column: str
    remedies: str
    answers: dict[str, list[int]]  # by an answer's digest, its true and false labels; only the first answers
    kept_as_classes: int  # rows whose label is false and whose answer says so too
    seem_verdicts: bool  # whether some label contradicts its answer, or is false beside any other answer


def no_labels() -> LabelCounts:
    return {"column": "", "remedies": "", "answers": {}, "kept_as_classes": 0, "seem_verdicts": False}


def as_number(value: Any) -> float | None:
    """A cell as a number, also where a table holds it as text. Yes is 1 and no is 0."""
    if (truth := as_truth(value)) is not None:
        return float(truth)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_verdict(value: Any) -> bool | None:
    """Whether a label says good or bad. None if it says neither, as a class's name or number does."""
    word = str(value).strip().lower()
    if word in _GOOD_WORDS | _BAD_WORDS:
        return word in _GOOD_WORDS
    if word in ("none", "on", "off"):
        return None
    return {1.0: True, 0.0: False, -1.0: False, None: None}.get(as_number(value))


def read_weight(value: Any, column: str, key: str, *, is_declared: bool) -> float:
    """A row's weight. Unless the column `is_declared` as that, one above 1 may be what a thing weighs."""
    weight = as_number(value)
    if weight is None or not 0 <= weight < 1e6:
        raise Refused(
            f"'{column}' holds {shown(value)}, but a row's weight is a number of at least 0. If the column means "
            f"something else, ignore it with {ignoring(key, column)}."
        )
    if weight > 1 and not is_declared:
        raise Refused(
            f"'{column}' is {weight:g}. To scale the row's loss by it, set {overrides(f'{key}.columns', weight=column)}"
            f". If the column means something else, ignore it with {ignoring(key, column)}."
        )
    return weight


def check_label(label: Label, answer: str, counts: LabelCounts) -> None:
    """Counts a label. Raises `LeftOut` if it marks a bad answer, and `Refused` if it may or may not."""
    is_good, word = as_verdict(label.value), str(label.value).strip().lower()
    bad = f"its label is false, which marks a bad answer. To train it anyway, set {ignoring(label.key, label.column)}"
    if label.is_verdict:
        if is_good is None:
            raise Refused(
                f"'{label.column}' must be true or false, not {shown(label.value)}. To ignore it, set "
                f"{ignoring(label.key, label.column)}."
            )
        if not is_good:
            raise LeftOut(bad)
        return
    answer = answer.strip().rstrip(".").lower()
    if is_good is None:
        if word != answer and (score := as_number(label.value)) is not None and 0 < score < 1:
            raise Refused(
                f"'{label.column}' is {score:g}, which may be a poor answer's score. The kto recipe takes labels of "
                f"true or false. To train every answer, ignore the column with {ignoring(label.key, label.column)}."
            )
        return
    counts["column"], counts["remedies"] = label.column, counts["remedies"] or label.remedies
    _count_answer(answer, is_good, counts["answers"])
    says_no = as_verdict(answer) is False
    if is_good:
        counts["seem_verdicts"] |= says_no
    elif says_no:
        counts["kept_as_classes"] += 1
    elif word == "false":
        counts["seem_verdicts"] = True
        raise LeftOut(bad)
    else:
        raise Refused(f"'{label.column}' is {shown(label.value)}, which may mark a bad answer. {label.remedies}")


def doubt_about_labels(counts: LabelCounts) -> str | None:
    """Why the rows that were kept or left out by their labels may be the wrong ones, if they may."""
    if not counts["seem_verdicts"]:
        return None
    if counts["kept_as_classes"]:
        problem = "is false beside the answer 'no', and other rows leave open whether that answer is bad"
    elif _are_classes(list(counts["answers"].values())):
        problem = "looks like a class, as answers recur and each has one label. Its false rows would not be trained"
    else:
        return None
    return f"'{counts['column']}' {problem}. {counts['remedies']}"


def _count_answer(answer: str, is_good: bool, answers: dict[str, list[int]]) -> None:
    if len(answers) <= _MOST_CLASSES:
        digest = hashlib.sha256(answer.encode(errors="replace")).hexdigest()[:12]
        answers.setdefault(digest, [0, 0])[0 if is_good else 1] += 1


def _are_classes(answers: list[list[int]]) -> bool:
    if len(answers) > _MOST_CLASSES or sum(map(min, answers)) > _MISLABELLED_SHARE * sum(map(sum, answers)):
        return False
    good = [true for true, false in answers if true >= false]
    bad = [false for true, false in answers if true < false]
    # One true row may be all that a rare class has.
    return bool(good and bad) and sum(bad) >= 2 * len(bad) and sum(good) + 1 >= 2 * len(good)
