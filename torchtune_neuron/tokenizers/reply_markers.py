"""Finds the text that a template writes around a reply's parts, however a model spaces it."""

import re

# What stands for each part in the messages that are rendered to learn a template's markers.
QUESTION, THOUGHT, ANSWER, NAME = "Zq7questionZq7", "Zq7thoughtZq7", "Zq7answerZq7", "Zq7nameZq7"
ANY_NAME = r"""[^\s<>\[\]{}()"',=]+"""  # of a tool or an argument
_PIECE = re.compile(r"<[^<>]*>|\[/?[A-Z_]+\]|\w+|\S")


def pieces(marker: str) -> list[str]:
    """A marker's tags, words and signs."""
    return _PIECE.findall(marker)


def pattern_of(marker: str) -> str:
    """Matches a marker with any white space between its pieces, and any tool's name in place of NAME."""
    return r"\s*".join(re.escape(piece).replace(NAME, ANY_NAME) for piece in pieces(marker))


def after_marker(text: str, marker: str, start: int = 0) -> int | None:
    """Where a marker ends, if nothing but white space lies between `start` and it."""
    found = re.compile(r"\s*" + pattern_of(marker)).match(text, start)
    return found.end() if found else None


def without_ending(text: str, ending: str) -> str:
    """Removes the longest start of `ending` that a text ends in, since a stop token may lie anywhere within it."""
    parts = pieces(ending)
    for count in range(len(parts), 0, -1):
        rest = text
        for piece in reversed(parts[:count]):
            if not (rest := rest.rstrip()).endswith(piece):
                break
            rest = rest.removesuffix(piece)
        else:
            if count == len(parts) or len(parts[count - 1]) > 1:  # a lone sign may be the reply's own
                return rest
    return text


def shared_start(first: str, second: str) -> str:
    """The start of `first`, through the last piece that the two have in common."""
    end = 0
    for one, other in zip(_PIECE.finditer(first), pieces(second), strict=False):
        if one.group() != other:
            break
        end = one.end()
    return first[:end]
