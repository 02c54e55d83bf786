"""One completion, from its tokens to the parts of OpenAI's message. A stream and a whole reply get the same parts."""

import codecs
import json
import secrets
import string
from bisect import bisect_left
from typing import Any, NamedTuple

from torchtune_neuron.generation.request import Token
from torchtune_neuron.serving.protocol import ChatRequest
from torchtune_neuron.tokenizers.reply_calls import Call, Tools
from torchtune_neuron.tokenizers.unfinished_replies import Settled, UnfinishedReplyReader

_LEAST_LOG_PROB = -9999.0  # JSON has no infinity
_ID_LENGTH = 9  # Mistral's templates refuse any other


class Reading(NamedTuple):
    """What a request's completions are read with."""

    request: ChatRequest
    tools: Tools
    prompt_end: str
    reader: UnfinishedReplyReader
    token_bytes: list[bytes]


class Delta(NamedTuple):
    reasoning: str
    content: str
    calls: list[dict[str, Any]]
    log_probs: list[dict[str, Any]]


class Choice:
    def __init__(self, reading: Reading) -> None:
        self._reading, self._stops = reading, reading.request.stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # it holds back a partial character
        self._text = ""
        self._answer_start: int | None = None  # followed only for stop strings, which do not apply to reasoning
        self._sent = Settled()
        self._unsent: list[tuple[int, Token]] = []  # for log-probabilities: where each token starts in the text
        self.token_count = 0
        self.finish_reason: str | None = None

    def add(self, token: Token) -> None:
        self.token_count += 1
        known, is_text = len(self._text), token.ending != "stop"
        if is_text and token.likelihoods:
            self._unsent.append((known, token))
        self._text += self._decoder.decode(self._reading.token_bytes[token.id] if is_text else b"", bool(token.ending))
        if (stop := self._stop_position(known)) is not None:
            self._text, self.finish_reason = self._text[:stop], "stop"
            self._unsent = [(start, token) for start, token in self._unsent if start < stop]
        elif token.ending:
            self.finish_reason = "length" if token.ending == "length" else "stop"

    def take(self) -> Delta:
        """Returns what is certain and has not been taken yet. Calls come whole, once the completion has ended."""
        request, tools, prompt, reader, _ = self._reading
        calls: list[Call] = []
        if self.finish_reason:
            reply, count = reader.read(self._text, prompt, tools), len(self._unsent)
            now = Settled(reply.reasoning, (reply.answer or "") if tools else reply.text)
            if tools:
                calls = reply.calls if request.allows_several_calls else reply.calls[:1]
            if calls and self.finish_reason == "stop":
                self.finish_reason = "tool_calls"
        else:
            text = self._without_partial_stop()
            now = reader.settled(text, prompt, tools, self._sent)
            is_certain = not self._stops or self._answer_start is not None
            count = bisect_left(self._unsent, len(text), key=lambda entry: entry[0]) if is_certain else 0
        before, self._sent = self._sent, now
        tokens, self._unsent = self._unsent[:count], self._unsent[count:]
        return Delta(
            now.reasoning[len(before.reasoning) :],
            now.answer[len(before.answer) :],
            [_call_entry(call) for call in calls],
            [self._token_entry(token) for _, token in tokens],
        )

    def _stop_position(self, searched: int) -> int | None:
        if not self._stops:
            return None
        if self._answer_start is None:
            self._answer_start, searched = self._reading.reader.answer_start(self._text, self._reading.prompt_end), 0
        if self._answer_start is None:
            return None
        found = (self._text.find(stop, max(self._answer_start, searched - len(stop))) for stop in self._stops)
        return min((position for position in found if position >= 0), default=None)

    def _without_partial_stop(self) -> str:
        if self._answer_start is not None:
            for start in range(max(self._answer_start, len(self._text) - max(map(len, self._stops))), len(self._text)):
                if any(stop.startswith(self._text[start:]) for stop in self._stops):
                    return self._text[:start]
        return self._text

    def _token_entry(self, token: Token) -> dict[str, Any]:
        def entry(id: int, log_prob: float) -> dict[str, Any]:
            own = self._reading.token_bytes[id]
            return {"token": own.decode(errors="replace"), "logprob": max(_LEAST_LOG_PROB, log_prob), "bytes": [*own]}

        assert token.likelihoods
        picked, top = token.likelihoods
        return entry(token.id, picked) | {"top_logprobs": [entry(*pair) for pair in top]}


def _call_entry(call: Call) -> dict[str, Any]:
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": id, "type": "function", "function": function}
