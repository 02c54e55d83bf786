"""Generates answers to compare with expected ones.

A response may use as many tokens as the expected answer could need, and more if it starts with a reasoning block.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.forest.sample import Exchange, PlacedImage
from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.replies import Reply, ReplyReader

_PROMPT_END = 256  # how many of a prompt's last tokens are decoded, to see whether it opens a reasoning block
_CALL_TOKENS = 256  # more room for a response that is cut off inside a tool call

# Takes prompts, the limit of each, and the images of each.
Complete = Callable[[list[Any], list[int], list[tuple[PlacedImage, ...]]], list[Completion]]


class Answered(NamedTuple):
    expected: Reply
    generated: Reply
    is_cut_off: bool
    has_broken_call: bool = False  # the response starts a tool call that does not parse

    @property
    def is_right(self) -> bool:
        if self.expected.answer is None:  # the expected response itself never closes its reasoning block
            return self.generated == self.expected
        return self.generated.matches(self.expected)

    def record(self) -> dict[str, Any]:
        """Returns this answer's line for an answers file."""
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
        self, exchanges: Sequence[Exchange], thought_tokens: int, answer_tokens: int | None = None
    ) -> list[Answered]:
        """Answers each exchange's prompt. Only responses that start reasoning get `thought_tokens` more tokens."""
        prompts, images = [exchange.prompt for exchange in exchanges], [exchange.images for exchange in exchanges]
        # An answer far longer than the expected one cannot equal it, however its JSON is spaced.
        limits = [2 * len(exchange.answer) + 8 for exchange in exchanges]
        limits = [min(limit, answer_tokens or limit) for limit in limits]
        completions = self._complete(prompts, limits, images)
        more = {
            index: room
            for index, completion in enumerate(completions)
            if (room := self._more_room(prompts[index], completion, thought_tokens))
        }
        if more:
            begun = [np.r_[prompts[index], completions[index].tokens] for index in more]
            rests = self._complete(begun, list(more.values()), [images[index] for index in more])
            for index, rest in zip(more, rests, strict=True):
                completions[index] = Completion(completions[index].tokens + rest.tokens, ending=rest.ending)
        return list(map(self._answered, exchanges, completions))

    def _answered(self, exchange: Exchange, completion: Completion) -> Answered:
        expected = self.read(exchange.prompt, exchange.answer.tolist())
        generated = self.read(exchange.prompt, completion.tokens)
        # If the expected answer itself looks like the start of a call, as a JSON object may, that says nothing.
        is_broken = self._reader.has_broken_call(generated) and not self._reader.has_broken_call(expected)
        return Answered(expected, generated, completion.ending == "length", is_broken)

    def _more_room(self, prompt: np.ndarray, completion: Completion, thought_tokens: int) -> int:
        """Returns how many more tokens a truncated response gets.

        That is enough to finish its reasoning, or its tool call, or to make up for the tokens that it reasoned in.
        """
        if completion.ending != "length" or not completion.tokens:
            return 0
        text, prompt_end = self._texts(prompt, completion.tokens)
        if self._reader.is_thinking(text, prompt_end):
            return thought_tokens + len(completion.tokens)
        reply = self._reader.read(text, prompt_end)
        if self._reader.has_broken_call(reply):
            return _CALL_TOKENS + len(completion.tokens)
        return len(completion.tokens) if reply.text != text.strip() else 0

    def _texts(self, prompt: np.ndarray, tokens: Sequence[int]) -> tuple[str, str]:
        reply = self._decode([token for token in tokens if token not in self._stop_tokens])
        return reply, self._decode(prompt[-_PROMPT_END:].tolist())
