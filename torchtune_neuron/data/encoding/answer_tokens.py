"""Tokenizes rendered chats so that each answer follows the very ids that its prompt has when it is encoded alone.

Mostly a chat's ids already do. Where a token would span the end of a prompt, as two newlines do, the turn gets a
sequence of its own: the prompt's ids, then the answer's.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

from torchtune_neuron.data.encoding.store import Spanned
from torchtune_neuron.data.encoding.turns import Rendered, Span
from torchtune_neuron.tokenizers.base import Range, Tokenizer


def encode_answers(texts: list[Rendered], tokenizer: Tokenizer, max_seq_len: int) -> Iterator[list[Spanned]]:
    """Yields each text's sequences. They end with the first whose prompt is longer than `max_seq_len`."""
    encoded = tokenizer.encode_ranges([each.text for each in texts], [[s[:2] for s in each.spans] for each in texts])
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
    """The ids of each prompt that its whole text does not start with, by the text's number and the prompt's length.

    A tokenizer cuts a text at its whole tokens first. So it is enough to compare a prompt's tail, from the last of
    them, and that is nearly always the same few characters.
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
