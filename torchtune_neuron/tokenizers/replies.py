"""The one reader of a model's replies. It learns where their parts lie by rendering marker messages."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchtune_neuron.tokenizers.chat_format import ChatFormat
from torchtune_neuron.tokenizers.reply_calls import Call, CallReader, Tools
from torchtune_neuron.tokenizers.reply_markers import (
    ANSWER,
    ANY_NAME,
    NAME,
    QUESTION,
    THOUGHT,
    after_marker,
    pattern_of,
    pieces,
    shared_start,
    without_ending,
)
from torchtune_neuron.utils.errors import UserError

# gpt-oss heads a call, and its remarks before one, in other ways than its template does.
_SAMPLED_CALL = re.compile(
    rf"(?:to=({ANY_NAME})\s*<\|channel\|>commentary|<\|channel\|>commentary\s+to=({ANY_NAME}))"
    r"\s*(?:<\|constrain\|>\s*)?(?:json\s*)?(?=<\|message\|>)"
)
_SAMPLED_REMARK = "<|channel|>commentary<|message|>"
_JSON_START = re.compile(r"[{\[]")


class _Thought(NamedTuple):
    opening: str
    closing: str


# These are thoughts on any template, since many templates never write what their models think.
_COMMON_THOUGHTS = (
    _Thought("<think>", "</think>"),
    _Thought("[THINK]", "[/THINK]"),
    _Thought("<|channel>thought", "<channel|>"),
)


@dataclass(frozen=True)
class Reply:
    """The parts of a reply, without their markers and the white space around them."""

    thought: str = ""
    answer: str | None = ""  # None if the reply ends within its thought
    calls: list[Call] = field(default_factory=list)
    text: str = ""  # all that follows the thought: the answer, and the calls as they were written

    def matches(self, expected: "Reply") -> bool:
        """Whether it gives the same answer and makes the same calls, in order. JSON is compared by value."""
        if self.answer is None or expected.answer is None:
            return False
        ours, theirs = (as_values(json.dumps(each.calls)) for each in (self, expected))
        return ours == theirs and as_values(self.answer) == as_values(expected.answer)


class ReplyReader:
    """Splits a reply into its thought, its answer and its tool calls."""

    def __init__(self, chat_format: ChatFormat | None = None) -> None:
        """Without a chat format, it knows the common kinds of thought and nothing else."""
        self._thoughts = list(_COMMON_THOUGHTS)
        self._header = ""  # between a question and the reply
        self._openings: list[str] = []  # of an answer
        self._endings: list[str] = []
        self._calls: CallReader | None = None
        if chat_format:
            self._learn(lambda message: _after_question(chat_format, message))

    def read(self, text: str, prompt: str = "", tools: Tools = None) -> Reply:
        """Reads a reply that was decoded with its special tokens. It may end in its stop token.

        `prompt`, or just its end, tells whether a thought is already open. `tools` give the types of arguments that
        are written without quotes. A call that does not parse stays in the answer.
        """
        thought, rest = self._split_thought(text, prompt)
        if rest is None:
            return Reply(self._bare(thought), None)
        rest = _SAMPLED_CALL.sub(lambda found: f"to={found[1] or found[2]}<|channel|>commentary json", rest)
        answer, calls = self._calls.split(rest, tools) if self._calls else (rest, [])
        return Reply(thought, self._bare(answer), calls, self._bare(rest))

    def is_thinking(self, start: str, prompt: str = "") -> bool:
        """Whether a reply that has got this far is within a thought, or within the marker that opens one."""
        begun = "".join(start.split())
        if begun and any("".join(each.opening.split()).startswith(begun) for each in self._thoughts):
            return True
        return self._split_thought(start, prompt)[1] is None

    def _split_thought(self, text: str, prompt: str) -> tuple[str, str | None]:
        """The thoughts that lead a reply, and what follows them. That is None if the last one is not closed."""
        thoughts: list[str] = []
        position, kind = 0, self._left_open(prompt)
        while True:
            for each in [kind] if kind else self._thoughts:
                if (start := after_marker(text, each.opening, position)) is not None:
                    kind, position = each, start
                    break
            if not kind:
                return "\n".join(thoughts).strip(), text[position:]
            closing = re.compile(pattern_of(kind.closing)).search(text, position)
            thoughts.append(text[position : closing.start() if closing else None].strip())
            if not closing:
                return "\n".join(thoughts).strip(), None
            kind, position = None, closing.end()

    def _left_open(self, prompt: str) -> _Thought | None:
        """The thought that a prompt ends in. What a user writes about thoughts opens none."""
        turn = prompt.rpartition(self._header)[2] if self._header and self._header in prompt else ""
        for each in self._thoughts:
            is_begun = after_marker(turn, each.opening) is not None and not re.search(pattern_of(each.closing), turn)
            if is_begun or prompt.rstrip().endswith(each.opening):
                return each
        return None

    def _bare(self, text: str) -> str:
        for opening in self._openings:
            text = text[after_marker(text, opening) or 0 :]
        for ending in self._endings:
            text = without_ending(text, ending)
        return text.strip()

    def _learn(self, render: Callable[[dict[str, Any] | None], str]) -> None:
        plain = render({"content": ANSWER})
        if ANSWER not in plain:
            return
        thinking = render({"content": ANSWER, "reasoning_content": THOUGHT, "thinking": THOUGHT})
        self._header = shared_start(plain.partition(ANSWER)[0], render(None))
        for each in _COMMON_THOUGHTS:
            self._header = self._header.partition(each.opening)[0].partition(each.closing)[0].rstrip()

        def reply(text: str) -> str:
            return text[after_marker(text, self._header) or 0 :] if self._header else text

        opening, _, ending = reply(plain).partition(ANSWER)
        before, _, between = reply(thinking).partition(ANSWER)[0].partition(THOUGHT)
        self._endings = [ending]
        if before.strip() and between.strip() and not self.is_thinking(before):
            # Each part is a message on a channel of its own, and the answer's opening is no part of the thought's end.
            closing = between.removesuffix(opening).strip() or between.strip()
            self._thoughts.append(_Thought(before.strip(), closing))
            self._endings.append(closing)
            self._openings.append(_SAMPLED_REMARK)

        def after_thought(text: str) -> str:
            return self._split_thought(reply(text), "")[1] or ""

        def with_calls(calls: list[Call], content: str = "") -> str:
            functions = [{"id": "abcdefghi", "type": "function", "function": each._asdict()} for each in calls]
            return after_thought(render({"content": content, "tool_calls": functions}))

        self._openings.append(after_thought(plain).partition(ANSWER)[0])
        remark, is_written, _ = with_calls([Call(NAME, {})], ANSWER).partition(ANSWER)
        if is_written and NAME not in remark:
            self._openings.append(remark)

        def only_calls(calls: list[Call]) -> str:
            text = with_calls(calls)
            return text[after_marker(text, self._openings[-1]) or 0 :]

        self._calls = CallReader.derive(only_calls)
        if self._calls and len(closing_pieces := pieces(self._calls.closing)) > 1:
            self._endings.append(closing_pieces[-1])  # a turn with calls may end in a token of its own


def _after_question(chat_format: ChatFormat, message: dict[str, Any] | None) -> str:
    """What the template writes after a question: this reply, or else the rest of the prompt. Empty if it refuses."""
    messages = [{"role": "user", "content": QUESTION}, *([{"role": "assistant", **message}] if message else [])]
    try:
        return chat_format.render(messages, prompt=not message).rpartition(QUESTION)[2]
    except UserError:
        return ""


def as_values(text: str) -> list[str]:
    """The text with each JSON object or array in one spelling."""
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
