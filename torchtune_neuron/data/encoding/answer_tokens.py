"""Tokenizes rendered chats so that each answer follows exactly the ids that its prompt has at inference.

Tokenizing the whole chat usually gives that. But a token can span the end of a prompt, as when two newlines merge. That
turn then gets a sequence of its own: the ids of the prompt alone, followed by the ids of the answer.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from torchtune_neuron.data.encoding.store import Spanned
from torchtune_neuron.data.encoding.turns import Rendered, Span
from torchtune_neuron.tokenizers.base import Range, Tokenizer


def encode_answers(texts: list[Rendered], tokenizer: Tokenizer, max_seq_len: int) -> Iterator[list[Spanned]]:
    """Yields each text's sequences. They stop after the first turn whose prompt is longer than `max_seq_len`."""
    ranges = [[span[:2] for span in rendered.spans] for rendered in texts]
    encoded = tokenizer.encode_ranges([rendered.text for rendered in texts], ranges)
    prompts = _prompts_that_differ(texts, encoded, tokenizer, max_seq_len)
    for number, (rendered, (ids, covered)) in enumerate(zip(texts, encoded, strict=True)):
        sequences: list[Spanned] = []
        spans: list[Span] = []
        for span, (start, end) in zip(rendered.spans, covered, strict=True):
            prompt = prompts.get((number, span.start))
            breaks = rendered.breaks[bisect_left(rendered.breaks, span.start) : bisect_left(rendered.breaks, span.end)]
            if prompt is None and not breaks:
                if end > 1:  # the first token is never a target
                    spans.append(Span(max(start, 1), end, span.weight))
                continue
            prompt = ids[:start] if prompt is None else prompt
            pieces = (rendered.text[a:b] for a, b in pairwise([span.start, *breaks, span.end]))
            own = prompt + [token for piece in pieces for token in tokenizer.encode_continuation(piece)]
            if spans and prompt[: spans[-1].end] != ids[: spans[-1].end]:
                sequences.append(Spanned(ids[: spans[-1].end], spans))
                spans = []
            after = ids[end:] if span is rendered.spans[-1] else []
            sequences.append(Spanned(own + after, [*spans, Span(max(len(prompt), 1), len(own), span.weight)]))
            spans = []
            if start > max_seq_len:
                break
        yield [*sequences, Spanned(ids, spans)] if spans or not sequences else sequences


def _prompts_that_differ(
    texts: list[Rendered], encoded: list[tuple[list[int], list[Range]]], tokenizer: Tokenizer, max_seq_len: int
) -> dict[tuple[int, int], list[int]]:
    """Returns the ids of each prompt that is tokenized differently alone than as the start of its chat.

    The keys are the text's index and the prompt's length in characters. A tokenizer first splits a text at its special
    and added tokens, so it is enough to compare a prompt from the last such token on. That tail is nearly always the
    same few characters.
    """
    whole = {token: text for text, token in tokenizer.whole_tokens.items()}
    tails = []
    for number, (rendered, (ids, covered)) in enumerate(zip(texts, encoded, strict=True)):
        for span, (start, _) in zip(rendered.spans, covered, strict=True):
            first = max(start - 1, 0)
            while first and ids[first] not in whole:
                first -= 1
            character = max(rendered.text.rfind(whole[ids[first]], 0, span.start), 0) if first else 0
            tails.append((number, span.start, first, start, rendered.text[character : span.start]))
            if start > max_seq_len:
                break
    alone = _ids_of({tail for *_, tail in tails}, tokenizer)
    doubtful = {
        (number, length): (texts[number].text[:length], start)
        for number, length, first, start, tail in tails
        if alone[tail] != encoded[number][0][first:start]
    }
    alone = _ids_of({prompt for prompt, _ in doubtful.values()}, tokenizer)
    return {key: alone[text] for key, (text, start) in doubtful.items() if alone[text] != encoded[key[0]][0][:start]}


def _ids_of(texts: set[str], tokenizer: Tokenizer) -> dict[str, list[int]]:
    encoded = tokenizer.encode_ranges(list(texts), [()] * len(texts))
    return {text: ids for text, (ids, _) in zip(texts, encoded, strict=True)}
