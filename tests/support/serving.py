"""Runs the server in this process on a free loopback port, with OpenAI's client for it."""

import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import openai

from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.serving.access import listen
from torchtune_neuron.serving.preparing import Preparer
from torchtune_neuron.serving.server import Server

HELLO = [{"role": "user", "content": "red cat"}]


@dataclass
class Served:
    client: openai.OpenAI
    port: int
    loaded: LoadedModel

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def ask(self, messages=HELLO, **options):
        return self.client.chat.completions.create(messages=messages, **{"model": "tiny"} | options)

    def stream(self, messages=HELLO, **options):
        """Returns the completion that the client assembles from a stream, and the chunks."""
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        chunks = list(self.ask(messages, stream=True, stream_options={"include_usage": True}, **options))
        for chunk in chunks:
            state.handle_chunk(chunk)
        return state.current_completion_snapshot, chunks

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    @contextmanager
    def saying(self, text):
        """Makes the model write a text and stop, whatever it is asked."""
        chat_format, add = self.loaded.chat_format, Sampler.add
        tokens = [*chat_format.tokenizer.encode_continuation(text), chat_format.end_tokens[0]]

        def scripted(sampler, request):
            return add(sampler, request._replace(constraints=[_Script(tokens) for _ in request.seeds]))

        with mock.patch.object(Sampler, "add", scripted):
            yield


class _Script:
    def __init__(self, tokens):
        self._tokens = list(tokens)

    def allowed(self):
        return (1 << self._tokens[0]).to_bytes(self._tokens[0] // 8 + 1, "little")

    def advance(self, token):
        del self._tokens[0]


@contextmanager
def serving(folder, key=None, max_requests=128):
    saved = SavedModel(str(folder))
    loaded = saved.load("cpu", "fp32", images=True)
    server = Server(loaded, Preparer(saved, "tiny", 400), key, max_requests)
    with listen("127.0.0.1", 0, key) as listener:
        port = listener.getsockname()[1]
        (thread := threading.Thread(target=server.run, args=(listener,), daemon=True)).start()
        try:
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=url, api_key=key or "unused", max_retries=0, timeout=120) as client:
                yield Served(client, port, loaded)
        finally:
            server.stop()
            thread.join()


def parts_of(completion):
    """Returns what must be the same in a streamed completion and a whole one."""
    return completion.usage.model_dump(), [
        {
            "role": choice.message.role,
            "reasoning": getattr(choice.message, "reasoning_content", ""),
            "content": choice.message.content or "",
            "calls": [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
            "tokens": [entry.bytes for entry in choice.logprobs.content] if choice.logprobs else None,
            "finish": choice.finish_reason,
        }
        for choice in completion.choices
    ]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
