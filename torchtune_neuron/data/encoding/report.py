"""Counts what preparing a dataset recognised, changed or left out, and refuses a dataset that loses too many rows."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

from torchtune_neuron.data.encoding.class_labels import MOST_LABELS, could_be_a_label
from torchtune_neuron.data.encoding.turns import trained_turns
from torchtune_neuron.data.shapes.examples import Chat
from torchtune_neuron.data.shapes.labels import LabelCounts, check_label, label_problem, no_labels
from torchtune_neuron.data.shapes.messages import split_reasoning
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

Tally = dict[str, tuple[int, str]]  # reason -> the number of rows, and the place of the first
_MAX_SHAPES_NAMED = 8
MAX_TOOLS_RECORDED = 64


class Lost(Exception):
    """The row is well formed, but has nothing that can be trained. It counts towards `max_lost_share`."""


@dataclass
class Report:
    rows: int = 0
    first_row: int = 0  # the number of the first row; a sliced split keeps the source's numbering
    shapes: dict[str, int] = field(default_factory=dict)
    lost: Tally = field(default_factory=dict)
    left_out: Tally = field(default_factory=dict)  # rows that their own weight or label excludes
    skipped: Tally = field(default_factory=dict)  # lines of a file that are not rows, such as a title
    notes: Tally = field(default_factory=dict)
    cut_rows: int = 0  # chats whose last turns do not fit within max_seq_len
    labels: LabelCounts = field(default_factory=no_labels)
    whole_tokens: list[int] = field(default_factory=list)  # the special and added tokens that occur
    end_tokens: list[int] = field(default_factory=list)  # the special tokens that end a trained answer or text
    largest_token: int = 0
    has_chats: bool = False
    images: int = 0  # how many rows have images
    image_digest: str = ""  # of all their content, in order
    # How the chats are prompted: the first two different system prompts, and the first two different values of each
    # template variable that any chat sets. None means that a chat has no such prompt or variable.
    system_prompts: list[str | None] = field(default_factory=list)
    variables: dict[str, list[Any]] = field(default_factory=dict)
    replaces_system_prompts: bool = False
    tools: list[Any] = field(default_factory=list)  # the different tools, until there are too many to record
    # How often each answer occurs, or None once they cannot be class labels.
    answers: dict[str, int] | None = field(default_factory=dict)
    # If only the start of a stream was read: the estimated number of rows in the whole stream, or 0 if unknown.
    estimated_rows: float | None = None

    @property
    def lost_rows(self) -> int:
        """How many rows were meant to be used, and could not be."""
        return _total(self.lost)

    @property
    def wanted_rows(self) -> int:
        """How many rows were meant to be used: all except those that their own weight or label excludes."""
        return self.rows - _total(self.left_out)

    def recognise(self, shape: str) -> None:
        shape = shape if shape in self.shapes or len(self.shapes) < _MAX_SHAPES_NAMED else "other columns"
        self.shapes[shape] = self.shapes.get(shape, 0) + 1

    def note_chat(self, chat: Chat) -> None:
        """Records a chat's system prompt, template variables and tools. Values that all chats share become defaults."""
        given, first = chat.variables or {}, chat.messages[0] if chat.messages else {}
        for name in sorted(given.keys() - {"documents"}):  # documents are content, not part of the prompt format
            self.variables.setdefault(name, [None] if self.has_chats else [])
        for name, values in self.variables.items():
            _add_distinct(values, given.get(name))
        _add_distinct(self.system_prompts, first["content"] if first.get("role") == "system" else None)
        for tool in chat.tools or ():
            _add_distinct(self.tools, tool, MAX_TOOLS_RECORDED + 1)
        self.replaces_system_prompts |= chat.lost_its_system_prompt
        self.has_chats = True

    def note_answers(self, chat: Chat, *, last_only: bool) -> None:
        """Counts a chat's trained answers. One with reasoning or tool calls is no class label."""
        for message in (chat.messages[index] for index in trained_turns(chat, last_only)):
            if self.answers is None:
                return
            reasoning, answer = split_reasoning(message)
            is_bare = not (reasoning.strip() or message.keys() & {"tool_calls", "function_calls"})
            self.note_answer(answer if is_bare else None)

    def note_answer(self, answer: str | None) -> None:
        """Counts an answer. None stands for one that is more than a text."""
        if answer is None or not could_be_a_label(answer):
            self.answers = None
        elif answer.strip() and self.answers is not None:
            self.answers[answer] = self.answers.get(answer, 0) + 1
            if len(self.answers) > MOST_LABELS:
                self.answers = None

    def note_images(self, digests: list[str]) -> None:
        self.images += 1
        self.image_digest = hashlib.sha256("".join([self.image_digest, *digests]).encode()).hexdigest()

    def check_label(self, chat: Chat, place: str) -> None:
        """Counts a chat's label, and raises if the label shows that the chat must not be trained."""
        if chat.label:
            check_label(chat.label, chat.messages[-1]["content"], self.labels, place)

    def leave_out(self, reason: str, place: str) -> None:
        _count(self.left_out, reason, place)

    def lose(self, reason: str, place: str) -> None:
        _count(self.lost, reason, place)

    def skip(self, reason: str, place: str) -> None:
        _count(self.skipped, reason, place)

    def note(self, what: str, place: str) -> None:
        _count(self.notes, what, place)

    def announce(self, source: str) -> None:
        for shape, count in self.shapes.items():
            log.info(f"Data: {source}, {_rows(count)} of {shape}")
        dropped = _lines(self.left_out | self.lost, "dropped")
        for line in _lines(self.skipped, "skipped") + dropped + _lines(self.notes, "kept"):
            log.warning(line)

    def refuse_if_too_few(self, source: str, max_lost_share: float, *, held_out: bool = False) -> None:
        """Refuses a source that has no usable row, loses too many rows, or has labels whose meaning is unclear.

        One lost row is always allowed, unless `max_lost_share` is 0.
        """
        if not self.rows:
            raise UserError(f"{source} has no rows.")
        if problem := label_problem(self.labels, source):
            raise UserError(problem)
        lost, wanted, use = self.lost_rows, self.wanted_rows, "scored" if held_out else "trained on"
        reasons = "".join(f"\n  {line}" for line in _lines(self.left_out | self.lost, "dropped"))
        if lost == wanted:
            raise UserError(f"{source}: {self.rows:,} of {_rows(self.rows)} cannot be {use}.{reasons}")
        if lost / wanted > max_lost_share and (lost > 1 or max_lost_share == 0):
            enough = math.ceil(100 * lost / wanted) / 100
            raise UserError(
                f"{source}: {lost:,} of {_rows(wanted)} cannot be {use}. To continue without them, raise "
                f"max_lost_share from {max_lost_share:g} to {enough:g}.{reasons}"
            )


def _total(tally: Tally) -> int:
    return sum(count for count, _ in tally.values())


def _add_distinct(values: list[Any], value: Any, most: int = 2) -> None:
    if len(values) < most and value not in values:
        values.append(value)


def _count(tally: Tally, what: str, place: str) -> None:
    count, first = tally.get(what, (0, place))
    tally[what] = (count + 1, first)


def _lines(tally: Tally, fate: str) -> list[str]:
    return [f"{_rows(count)} {fate}: {what} (first: {first})" for what, (count, first) in tally.items()]


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
