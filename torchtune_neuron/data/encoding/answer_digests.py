"""Digests of a chat's answers, which show whether training and validation data share an answer.

A digest covers an answer and all messages before it. It ignores reasoning, weights and the ids of tool calls, and no
chat template changes it.
"""

import hashlib
import json
from typing import Any

from torchtune_neuron.data.encoding.turns import trained_turns
from torchtune_neuron.data.shapes.examples import Chat, Pair
from torchtune_neuron.data.shapes.messages import split_reasoning
from torchtune_neuron.tokenizers.template import Message


def digests_of_chat(chat: Chat, default_system_prompt: str | None, last_only: bool) -> list[int]:
    """Returns one digest for each trained answer, in order."""
    running = hashlib.sha1(usedforsecurity=False)
    if (documents := (chat.variables or {}).get("documents")) or chat.tools:
        running.update(_as_json([chat.tools, documents]).encode())
    if default_system_prompt and chat.messages[0]["role"] != "system":
        running.update(message_key({"role": "system", "content": default_system_prompt}))
    turns, digests = set(trained_turns(chat, last_only)), []
    for index, message in enumerate(chat.messages):
        running.update(message_key(message))
        if index in turns:
            digests.append(int.from_bytes(running.digest()[:8]))
    return digests


def digest_of_pair(pair: Pair, default_system_prompt: str | None) -> int:
    """Returns one digest for both sides, since a preference is trained as a whole."""
    sides = [digests_of_chat(chat, default_system_prompt, last_only=True) for chat in pair]
    return int.from_bytes(hashlib.sha1(repr(sides).encode(), usedforsecurity=False).digest()[:8])


def message_key(message: Message) -> bytes:
    """Returns equal bytes for messages with the same role, text, images and tool calls, whatever their reasoning."""
    calls = [call["function"] for call in message.get("tool_calls") or ()] or message.get("function_calls")
    text = f"{message['role']}\0{split_reasoning(message)[1].strip()}\0{_as_json(calls) if calls else ''}\0"
    if "images" in message:
        text += "".join(source.digest for source in message["images"])
    return text.encode(errors="surrogatepass")


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
