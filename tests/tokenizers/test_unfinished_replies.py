"""What is settled of an unfinished reply is always the start of what the finished reply is read as."""

import random

import pytest

from tests.support import real, tiny
from tests.tokenizers.test_replies import ONE_OF_EACH, TOOLS, format_of, written  # noqa: F401
from torchtune_neuron.tokenizers import load_tokenizer
from torchtune_neuron.tokenizers.replies import Call
from torchtune_neuron.tokenizers.reply_markers import pieces
from torchtune_neuron.tokenizers.unfinished_replies import Settled, UnfinishedReplyReader

THOUGHT, ANSWER = "Is a < b? Go to=1,\nso yes.", "Yes: {a} < [b], that is it."
CALLS = [Call("look_up", {"digits": "1"})]


def settle(reader, text, prompt, tools):
    """Reads a reply a character at a time. It may end anywhere, so each state must start every later reading."""
    state = Settled()
    for end in range(1, len(text) + 1):
        before, state = state, reader.settled(text[:end], prompt, tools, state)
        reply = reader.read(text[:end], prompt, tools)
        whole = reply.reasoning, (reply.answer or "") if tools else reply.text
        for earlier, now, final in zip(before, state, whole, strict=True):
            assert now.startswith(earlier) and final.startswith(now), text[:end]
    return state


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_reply_is_settled_as_it_is_written(format_of, name):  # noqa: F811
    reader = UnfinishedReplyReader(chat_format := format_of(name))
    thinking = {"reasoning_content": THOUGHT, "thinking": THOUGHT}
    prompt, text = written(chat_format, ANSWER, **thinking)
    assert settle(reader, text, prompt, TOOLS) == (THOUGHT if THOUGHT in text else "", ANSWER)
    assert text[reader.answer_start(text, prompt) :].startswith(ANSWER)
    parts = [
        *pieces(text),
        *"<{ \n",
        "<think>",
        "</think>",
        "<|channel|>commentary to=functions.look_up json<|message|>{}",
    ]
    for case in filter(None, [written(chat_format, "", CALLS, **thinking), written(chat_format, ANSWER, CALLS)]):
        settle(reader, case[1], case[0], TOOLS)
        settle(reader, case[1], case[0], None)
        parts += pieces(case[1])
    draw = random.Random(0)
    for _ in range(6):
        settle(reader, "".join(draw.choices(parts, k=12)), prompt, draw.choice([TOOLS, None]))


@pytest.mark.parametrize("file", [None, real.LLAMA3, real.TEKKEN, real.MISTRAL_V3])
def test_the_bytes_of_tokens_add_up_to_the_text(tmp_path, file):
    tiny.write_tokenizer(tmp_path)
    tokenizer = load_tokenizer(file or tmp_path)
    text, table = f"red  é\n\t🦩梨{tokenizer.named_tokens['eos_token']}x", tokenizer.token_bytes()
    assert b"".join(table[token] for token in tokenizer.encode_continuation(text)) == text.encode()
