"""Reads a reply while it is being written, and says how one is laid out, for a program that streams or guides it."""

from collections.abc import Iterable
from typing import NamedTuple

import regex

from torchtune_neuron.tokenizers.chat_format import ChatFormat
from torchtune_neuron.tokenizers.replies import SAMPLED_CALL, SAMPLED_REMARK, ReasoningMarkers, ReplyReader
from torchtune_neuron.tokenizers.reply_calls import CallReader, Tools
from torchtune_neuron.tokenizers.reply_markers import pattern_of

_SAMPLED_CALL = regex.compile(rf"(?!\Bt){SAMPLED_CALL.pattern}")  # the last letter of a word does not start `to=`


class Layout(NamedTuple):
    """The markers of a reply. It has reasoning if the model thinks, and then an answer or calls."""

    reasoning: list[ReasoningMarkers]  # the kinds of block that may come first
    is_reasoning_open: bool  # whether the prompt has written the opening of the one block in `reasoning`
    answer_opening: str
    calls: CallReader | None


class Settled(NamedTuple):
    """The starts of a reply's reasoning and answer, which no further text can change."""

    reasoning: str = ""
    answer: str = ""


class UnfinishedReplyReader(ReplyReader):
    def __init__(self, chat_format: ChatFormat) -> None:
        super().__init__(chat_format)
        sources = "".join(chat_format.exported_templates().values())
        self._own_reasoning = [
            markers
            for markers in self._reasoning_markers
            if any(marker in sources or marker in chat_format.tokenizer.whole_tokens for marker in markers)
            or markers.closing in self._endings
        ]
        self._reasoning_openings = _patterns(markers.opening for markers in self._reasoning_markers)
        self._answer_openings = _patterns(self._openings)
        closings = [markers.closing for markers in self._reasoning_markers]
        self._tails = [
            regex.compile(rf"(?:{pattern_of(end)})\s*\Z") for end in {*self._endings, *closings} if end.strip()
        ]
        self._call_opening = regex.compile(pattern_of(self._calls.opening) if self._calls else "")

    def layout(self, prompt: str) -> Layout:
        opening = next((opening for opening in self._openings if opening != SAMPLED_REMARK), "").strip()
        if markers := self._left_open(prompt):
            return Layout([markers], True, opening, self._calls)
        is_closed = any(
            prompt.rstrip().endswith(markers.closing) and markers.closing not in self._endings
            for markers in self._own_reasoning
        )
        return Layout([] if is_closed else self._own_reasoning, False, opening, self._calls)

    def answer_start(self, text: str, prompt: str) -> int | None:
        """Returns where the text after the reasoning and any opening starts, or None until that is certain."""
        rest = self._split_reasoning(text, prompt)[1]
        if rest is None or any(pattern.match(rest, partial=True) for pattern in self._reasoning_openings):
            return None
        start = self._after_openings(rest)
        return None if start is None else len(text) - len(rest) + start

    def settled(self, text: str, prompt: str, tools: Tools, before: Settled) -> Settled:
        """Returns how the reasoning and the answer of `read` will start. `before` is the result for a shorter text.

        The answer stops at the first call. Without tools, it is the start of `Reply.text`, in which calls are text.
        """
        reasoning, rest = self._split_reasoning(text, prompt)
        if rest is None:
            if self._after_openings(reasoning) != 0:  # `read` removes an opening only if the block is never closed
                return before
            return before._replace(reasoning=self._without_tail(reasoning, len(before.reasoning)))
        if self._after_openings(reasoning) == 0:
            before = before._replace(reasoning=self._without_tail(reasoning, len(before.reasoning)))
        if any(pattern.match(rest, partial=True) for pattern in self._reasoning_openings):
            return before
        rest = self._before_calls(rest, tools, len(before.answer))
        if (start := self._after_openings(rest)) is None:
            return before
        return Settled(reasoning, self._without_tail(rest[start:], len(before.answer)))

    def _after_openings(self, text: str) -> int | None:
        """Returns where a text starts after its openings and white space, or None if it may be inside an opening."""
        position = 0
        for pattern in self._answer_openings:
            if found := pattern.match(text, position, partial=True):
                if found.partial:
                    return None
                position = found.end()
        rest = text[position:].lstrip()
        return len(text) - len(rest) if rest else None

    def _before_calls(self, text: str, tools: Tools, start: int) -> str:
        patterns = [_SAMPLED_CALL]
        if tools and self._calls:
            if self._call_opening.pattern:
                patterns.append(self._call_opening)
            elif self._calls.may_start(text):
                return ""
        found = (pattern.search(text, start, partial=True) for pattern in patterns)
        return text[: min((match.start() for match in found if match), default=None)]

    def _without_tail(self, text: str, start: int) -> str:
        """Removes what may yet turn out to be an ending, or several. The text before `start` is known not to be."""
        for _ in range(len(self._endings) + 1):
            text = text.rstrip()
            found = (pattern.search(text, start, partial=True) for pattern in self._tails)
            if (end := min((match.start() for match in found if match), default=len(text))) >= len(text):
                break
            text = text[:end]
        return text.rstrip()


def _patterns(markers: Iterable[str]) -> list[regex.Pattern[str]]:
    return [regex.compile(r"\s*" + pattern_of(marker)) for marker in markers if marker.strip()]
