"""Collects one request's tokens into OpenAI's response, whole or in chunks."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from torchtune_neuron.generation.request import Token
from torchtune_neuron.serving.choice import Choice, Delta
from torchtune_neuron.serving.preparing import Prepared
from torchtune_neuron.serving.refusal import Refusal
from torchtune_neuron.serving.scheduler import Scheduler, Work


class ChatCompletion:
    """A context in which the request runs. Leaving it frees the request's place in the sampler."""

    def __init__(self, prepared: Prepared, scheduler: Scheduler, model_name: str) -> None:
        self._request, self._scheduler = prepared.reading.request, scheduler
        self._choices = [Choice(prepared.reading) for _ in range(self._request.n)]
        self._loop = asyncio.get_running_loop()
        self._arrivals: asyncio.Queue[list[Token] | Refusal] = asyncio.Queue()
        self._work = Work(prepared.sampler_request, prepared.guide, self._deliver)
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}

    def __enter__(self) -> "ChatCompletion":
        self._scheduler.submit(self._work)
        return self

    def __exit__(self, *exception: object) -> None:
        self._scheduler.cancel(self._work)

    @property
    def usage(self) -> dict[str, int]:
        prompt, generated = len(self._work.request.prompt), sum(choice.token_count for choice in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    async def whole(self) -> dict[str, Any]:
        while not self._has_ended():
            await self._read()
        choices = []
        for index, choice in enumerate(self._choices):
            delta = choice.take()
            message = {"role": "assistant", "content": None if delta.calls else "", "refusal": None} | _message(delta)
            choices.append(self._entry(index, delta) | {"message": message})
        return self._head | {"object": "chat.completion", "choices": choices, "usage": self.usage}

    async def chunks(self) -> AsyncIterator[list[dict[str, Any]]]:
        """Yields the chunks that are ready. The first come once generation has started."""
        head = self._head | {"object": "chat.completion.chunk"}
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        entries = [{"index": index, **opening} for index in range(len(self._choices))]
        while not self._has_ended():
            for index in await self._read():
                delta = self._choices[index].take()
                delta = delta._replace(calls=[{"index": place, **call} for place, call in enumerate(delta.calls)])
                if any(delta) or self._choices[index].finish_reason:
                    entries.append(self._entry(index, delta) | {"delta": _message(delta)})
            if entries:
                yield [head | {"choices": [entry]} for entry in entries]
            entries = []
        if self._request.stream_options.include_usage:
            yield [head | {"choices": [], "usage": self.usage}]

    def _deliver(self, arrival: list[Token] | Refusal) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._arrivals.put_nowait, arrival)

    def _has_ended(self) -> bool:
        return all(choice.finish_reason for choice in self._choices)

    async def _read(self) -> list[int]:
        """Waits for tokens, takes in all that have arrived, and returns which choices they belong to."""
        arrivals, changed = [await self._arrivals.get()], set()
        arrivals += [self._arrivals.get_nowait() for _ in range(self._arrivals.qsize())]
        for arrival in arrivals:
            if isinstance(arrival, Refusal):
                raise arrival
            for token in arrival:
                if not (choice := self._choices[token.member]).finish_reason:
                    choice.add(token)
                    changed.add(token.member)
                    if choice.finish_reason and not token.ending:
                        self._scheduler.cancel(self._work, token.member)
        return sorted(changed)

    def _entry(self, index: int, delta: Delta) -> dict[str, Any]:
        log_probs = {"content": delta.log_probs, "refusal": None} if self._request.logprobs else None
        return {"index": index, "logprobs": log_probs, "finish_reason": self._choices[index].finish_reason}


def _message(delta: Delta) -> dict[str, Any]:
    parts = {"reasoning_content": delta.reasoning, "content": delta.content, "tool_calls": delta.calls}
    return {name: part for name, part in parts.items() if part}
