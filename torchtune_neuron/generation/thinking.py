"""Answers to be judged: a reply gets as many tokens as its answer can need, and more if it thinks first."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.replies import Reply, ReplyReader

_PROMPT_END = 256  # tokens that are decoded to see whether a prompt has opened a thought

Complete = Callable[[list[Any], list[int]], list[Completion]]  # continues prompts, each up to its limit


class Answered(NamedTuple):
    expected: Reply
    generated: Reply
    is_cut_off: bool

    @property
    def is_right(self) -> bool:
        if self.expected.answer is None:  # the data itself never closes its thought
            return self.generated == self.expected
        return self.generated.matches(self.expected)

    def record(self) -> dict[str, Any]:
        """Its line in a file of answers."""
        return {
            "expected": self.expected.text,
            "generated": self.generated.text,
            "thought": self.generated.reasoning,
            "match": self.is_right,
            "stop_reason": "length" if self.is_cut_off else "stop",
        }


class Answerer:
    def __init__(self, chat_format: ChatFormat, stop_tokens: Collection[int], complete: Complete) -> None:
        self._reader, self._decode = ReplyReader(chat_format), chat_format.tokenizer.decode
        self._stop_tokens, self._complete = stop_tokens, complete

    def read(self, prompt: np.ndarray, tokens: Sequence[int]) -> Reply:
        return self._reader.read(*self._texts(prompt, tokens))

    def answer(
        self, exchanges: Sequence[tuple[np.ndarray, np.ndarray]], thought_tokens: int, answer_tokens: int | None = None
    ) -> list[Answered]:
        """Answers each prompt, beside its expected answer. Only replies that think are given `thought_tokens` more."""
        prompts = [prompt for prompt, _ in exchanges]
        # An answer far longer than the expected one cannot equal it, however its JSON is spaced.
        limits = [2 * len(expected) + 8 for _, expected in exchanges]
        limits = [min(limit, answer_tokens or limit) for limit in limits]
        completions = self._complete(prompts, limits)
        more = {
            index: room
            for index, each in enumerate(completions)
            if (room := self._more_room(prompts[index], each, thought_tokens))
        }
        if more:
            begun = [np.r_[prompts[index], completions[index].tokens] for index in more]
            for index, rest in zip(more, self._complete(begun, list(more.values())), strict=True):
                completions[index] = Completion(completions[index].tokens + rest.tokens, ending=rest.ending)
        return [
            Answered(self.read(prompt, expected.tolist()), self.read(prompt, each.tokens), each.ending == "length")
            for (prompt, expected), each in zip(exchanges, completions, strict=True)
        ]

    def _more_room(self, prompt: np.ndarray, completion: Completion, thought_tokens: int) -> int:
        """How many more tokens a reply gets: room to end its thought, or the answer's room that a thought took."""
        if completion.ending != "length" or not completion.tokens:
            return 0
        text, asked = self._texts(prompt, completion.tokens)
        if self._reader.is_thinking(text, asked):
            return thought_tokens + len(completion.tokens)
        return len(completion.tokens) if self._reader.read(text, asked).text != text.strip() else 0

    def _texts(self, prompt: np.ndarray, tokens: Sequence[int]) -> tuple[str, str]:
        reply = self._decode([token for token in tokens if token not in self._stop_tokens])
        return reply, self._decode(prompt[-_PROMPT_END:].tolist())
