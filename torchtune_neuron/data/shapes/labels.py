"""Decides whether a row's `label` is a verdict (this answer is good or bad) or a class (this text is about sport).

A bad answer must not be trained, and a class must not be dropped. Some labels can be decided from their own row. The
others are counted, and `label_problem` decides them from the counts.
"""

import hashlib
import re
from typing import Any, NamedTuple, NotRequired, TypedDict

from torchtune_neuron.data.shapes.cells import as_number, shown
from torchtune_neuron.data.shapes.column_names import ignore_override, overrides, plain_name
from torchtune_neuron.data.shapes.marks import LeftOut, Refused

_GOOD_WORDS = {"y", "good", "chosen", "correct", "desirable", "thumbs_up"}
_BAD_WORDS = {"n", "bad", "rejected", "incorrect", "wrong", "undesirable", "thumbs_down"}
# Verdicts that are also the usual names of classes, as in sentiment or safety classification.
_GOOD_CLASS_WORDS = {
    "like", "liked", "up", "upvote", "upvoted", "thumbsup", "👍", "positive", "pos", "pass", "passed", "success",
    "safe", "harmless", "benign", "helpful", "useful", "accept", "accepted", "acceptable", "approve", "approved",
    "preferred", "valid", "accurate", "faithful", "relevant", "appropriate", "satisfied", "right", "ok", "okay",
    "great", "excellent", "perfect", "best", "better", "high_quality",
}  # fmt: skip
_BAD_CLASS_WORDS = {
    "dislike", "disliked", "down", "downvote", "downvoted", "thumbsdown", "👎", "negative", "neg", "fail", "failed",
    "failure", "unsafe", "harmful", "toxic", "offensive", "unhelpful", "useless", "reject", "unacceptable",
    "disapproved", "dispreferred", "invalid", "inaccurate", "unfaithful", "hallucinated", "hallucination", "irrelevant",
    "inappropriate", "unsatisfied", "dissatisfied", "poor", "terrible", "awful", "worst", "worse", "low_quality",
}  # fmt: skip
_MODIFIED_WORD = re.compile(r"(?:(not|non)_)?(?:very_)?(.*)", re.DOTALL)
_MAX_CLASSES = 200
_STRAY_FRACTION = 0.05  # this fraction of the labels may be mistakes without changing what the column is taken for


class Label(NamedTuple):
    value: Any
    column: str
    key: str  # the dataset's key in the config
    is_verdict: bool  # whether the column is known to mark answers as good or bad, and so cannot be a class

    @property
    def remedies(self) -> str:
        return (
            f"If the label is a class, ignore the column with {ignore_override(self.key, self.column)}. If it marks "
            f"bad answers, the kto recipe learns from them, and {overrides(f'{self.key}.columns', label=self.column)} "
            "leaves them out."
        )


class LabelCounts(TypedDict):
    """The evidence, over many rows, on whether labels are classes or verdicts.

    It is stored as JSON in a stream's checkpoint. Older checkpoints lack the optional keys.
    """

    column: str
    remedies: str
    answers: dict[str, list[int]]  # an answer's digest -> its counts of good and bad labels; the first answers only
    kept_as_classes: int  # rows whose label is false and whose answer is "no"
    seem_verdicts: bool  # whether some label contradicts its answer, or is false beside an answer other than "no"
    rows: NotRequired[int]  # with any label
    class_numbers: NotRequired[int]  # rows whose label is a whole number above 1
    zero_refusal: NotRequired[str]  # for the first label of 0; it applies unless the labels number several classes
    word_refusal: NotRequired[str]  # for the first label like "negative"; it applies unless the answers are classes


def no_labels() -> LabelCounts:
    return {"column": "", "remedies": "", "answers": {}, "kept_as_classes": 0, "seem_verdicts": False}


def as_verdict(value: Any) -> bool | None:
    """Returns whether a label means good or bad, or None if it means neither, as "sport" or 7 does."""
    verdict = _plain_verdict(value)
    return _class_word_verdict(value) if verdict is None else verdict


def check_label(label: Label, answer: str, counts: LabelCounts, place: str) -> None:
    """Counts a row's label. Raises `LeftOut` if it marks a bad answer, and `Refused` if its meaning is unclear."""
    if label.is_verdict:
        _require_good(label)
        return
    answer = answer.strip().rstrip(".").lower()
    counts["rows"] = counts.get("rows", 0) + 1
    if (is_good := as_verdict(label.value)) is None:
        _check_class(label, answer, counts)
        return
    counts["column"], counts["remedies"] = label.column, counts["remedies"] or label.remedies
    _count_answer(answer, is_good, counts["answers"])
    answer_is_no = _plain_verdict(answer) is False
    if is_good:
        counts["seem_verdicts"] |= answer_is_no
    elif _plain_verdict(label.value) is None:
        if not _answer_states(str(label.value), answer):
            counts.setdefault("word_refusal", f"{place}: {_may_be_bad(label)}")
    elif answer_is_no:
        counts["kept_as_classes"] += 1
    elif (word := str(label.value).strip().lower()) == "false":
        counts["seem_verdicts"] = True
        raise _left_out(label)
    elif word in ("0", "0.0"):
        counts.setdefault("zero_refusal", f"{place}: {_may_be_bad(label)}")
    else:
        raise Refused(_may_be_bad(label))


def label_problem(counts: LabelCounts, source: str) -> str | None:
    """Returns an error message if the labels seen so far may have kept or left out the wrong rows."""
    are_classes = _are_classes(list(counts["answers"].values()))
    # Numbers beside answers that do not recur may be ratings, of which 0 is the worst.
    are_class_numbers = are_classes and counts.get("class_numbers", 0) > _STRAY_FRACTION * counts.get("rows", 0)
    if "zero_refusal" in counts and not are_class_numbers:
        return counts["zero_refusal"]
    if "word_refusal" in counts and not are_classes:
        return counts["word_refusal"]
    if not counts["seem_verdicts"] or are_class_numbers:
        return None
    if counts["kept_as_classes"]:
        problem = "is false where the answer is 'no', and the other rows do not show whether that marks a bad answer"
    elif are_classes:
        problem = "looks like a class: answers recur, each with one label. Rows labelled false would not be trained"
    else:
        return None
    return f"{source}: '{counts['column']}' {problem}. {counts['remedies']}"


def _plain_verdict(value: Any) -> bool | None:
    word = plain_name(str(value))
    if word in _GOOD_WORDS or word in _BAD_WORDS:
        return word in _GOOD_WORDS
    if word in ("none", "on", "off"):
        return None
    return {1.0: True, 0.0: False, -1.0: False, None: None}.get(as_number(value))


def _class_word_verdict(value: Any) -> bool | None:
    """Reads words such as "positive", "unsafe", "very poor" and "not helpful"."""
    found = _MODIFIED_WORD.fullmatch(plain_name(str(value)))
    assert found
    negation, word = found.groups()
    if word in _GOOD_CLASS_WORDS or word in _GOOD_WORDS:
        return not negation
    if word in _BAD_CLASS_WORDS or word in _BAD_WORDS:
        return bool(negation)
    return None


def _answer_states(label: str, answer: str) -> bool:
    """Whether an answer repeats a label such as "negative": as a synonym, or as a word near its start or its end."""
    if as_verdict(answer) is False:
        return True
    words, wanted = re.findall(r"[^\W_]+", answer), " ".join(re.findall(r"[^\W_]+", label.lower()))
    return bool(wanted) and any(f" {wanted} " in f" {' '.join(end)} " for end in (words[:10], words[-10:]))


def _require_good(label: Label) -> None:
    if (is_good := as_verdict(label.value)) is None:
        raise Refused(
            f"'{label.column}' must be true or false, or a word such as 'good' or 'bad', not {shown(label.value)}. To "
            f"ignore the column, set {ignore_override(label.key, label.column)}."
        )
    if not is_good:
        raise _left_out(label)


def _check_class(label: Label, answer: str, counts: LabelCounts) -> None:
    """Counts a label that is no verdict. Refuses a fraction, which is more likely a score than a class."""
    if (number := as_number(label.value)) is None:
        return
    if number > 1 and number.is_integer():
        counts["class_numbers"] = counts.get("class_numbers", 0) + 1
    elif 0 < number < 1 and str(label.value).strip().lower() != answer:
        raise Refused(
            f"'{label.column}' is {number:g}, which may be the score of a poor answer. The kto recipe takes labels of "
            f"true or false. To train every answer, ignore the column with {ignore_override(label.key, label.column)}."
        )


def _may_be_bad(label: Label) -> str:
    return f"'{label.column}' is {shown(label.value)}, which may mark a bad answer. {label.remedies}"


def _left_out(label: Label) -> LeftOut:
    override = ignore_override(label.key, label.column)
    return LeftOut(f"its label is false, which marks a bad answer. To train it anyway, set {override}")


def _count_answer(answer: str, is_good: bool, answers: dict[str, list[int]]) -> None:
    if len(answers) <= _MAX_CLASSES:
        digest = hashlib.sha256(answer.encode(errors="replace")).hexdigest()[:12]
        answers.setdefault(digest, [0, 0])[0 if is_good else 1] += 1


def _are_classes(answers: list[list[int]]) -> bool:
    """Whether the answers recur and each has one label, given each answer's counts of good and bad labels."""
    if len(answers) > _MAX_CLASSES or sum(map(min, answers)) > _STRAY_FRACTION * sum(map(sum, answers)):
        return False
    good = [true for true, false in answers if true >= false]
    bad = [false for true, false in answers if true < false]
    # The + 1 allows for a rare class with a single row.
    return bool(good and bad) and sum(bad) >= 2 * len(bad) and sum(good) + 1 >= 2 * len(good)
