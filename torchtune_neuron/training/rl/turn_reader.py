"""Reads a sampled turn: as plain text, as a parsed reply, and as the message that TRL would give a reward function."""

import json
from collections.abc import Sequence
from dataclasses import replace

from torchtune_neuron.generation.sampler import Completion
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.base import any_of
from torchtune_neuron.tokenizers.replies import Reply, ReplyReader
from torchtune_neuron.tokenizers.reply_calls import Tools
from torchtune_neuron.tokenizers.template import Message


class TurnReader:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._tokenizer = tokenizer = chat_format.tokenizer
        self._special = {tokenizer.whole_tokens[text] for text in tokenizer.special_tokens}
        self._special_text, self.replies = any_of(tokenizer.special_tokens), ReplyReader(chat_format)
        schema = tokenizer.settings.get("response_template") or tokenizer.settings.get("response_schema")
        self.has_response_schema = bool(schema)
        self._reasoning_key = "thinking" if '"thinking"' in json.dumps(schema) else "reasoning_content"

    def text(self, completion: Completion) -> str:
        """Decodes a completion without its special tokens."""
        return self.plain_text(_before_stop_token(completion))

    def plain_text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self._special])

    def reply(self, completion: Completion, prompt: str, tools: Tools = None) -> Reply:
        """Parses a completion with its special tokens, which mark reasoning, then strips those from the answer."""
        return self.without_special_text(self.raw_reply(completion, prompt, tools))

    def raw_reply(self, completion: Completion, prompt: str, tools: Tools) -> Reply:
        return self.replies.read(self._tokenizer.decode(_before_stop_token(completion)), prompt, tools)

    def without_special_text(self, reply: Reply) -> Reply:
        return replace(reply, answer=reply.answer and self._special_text.sub("", reply.answer).strip())

    def message(self, reply: Reply) -> Message:
        message: Message = {"role": "assistant", "content": reply.answer or ""}
        if reply.reasoning:
            message[self._reasoning_key] = reply.reasoning
        if reply.calls:
            message["tool_calls"] = [{"type": "function", "function": call._asdict()} for call in reply.calls]
        return message


def _before_stop_token(completion: Completion) -> list[int]:
    return completion.tokens[: -1 if completion.ending == "stop" else None]
