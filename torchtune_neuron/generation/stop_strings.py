"""Finds stop strings in generated text."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]
_CHARACTER_BYTES = 4  # at most, in UTF-8


def reached_stop_string(tokens: list[int], first: int, stops: Sequence[str], decode: Decode) -> bool:
    """Whether the last token completes a stop string in the text of `tokens[first:]`. Only the end is decoded."""
    # Every token has at least one byte. One extra token is decoded, because a tokenizer may drop a text's leading
    # space.
    start = max(first, len(tokens) - max(len(stop.encode()) for stop in stops) - 1)
    for earlier in range(_CHARACTER_BYTES):
        text = decode(tokens[max(first, start - earlier) :])
        if not text.startswith("\ufffd"):  # otherwise these tokens start in the middle of a character
            break
    return any(stop in text for stop in stops if stop)


def before_stop_string(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop and stop in text), default=None)]
