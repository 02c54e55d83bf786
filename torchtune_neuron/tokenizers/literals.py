"""Parses values in the syntax of JSON, Python or Gemma. Templates mix the three within one tool call."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SCALAR = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|None")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]]+")


class Literals:
    """A cursor in a text, which advances as values are read. Text that is not a value raises ValueError."""

    def __init__(self, text: str, position: int = 0, quote: str = "") -> None:
        """`quote` is a token that encloses strings in which nothing is escaped."""
        self.text, self.position, self._quote = text, position, quote

    def value(self) -> Any:
        if self._quote and self.takes(self._quote):
            end = self.text.index(self._quote, self.position)
            string, self.position = self.text[self.position : end], end + len(self._quote)
            return string
        if self.takes("["):
            return [self.value() for _ in self.entries("]")]
        if self.takes("{"):
            return {self.key(":"): self.value() for _ in self.entries("}")}
        if self.text.startswith(("'", '"'), self.position):
            return _unescaped(self.match(_STRING))
        return json.loads(self.match(_SCALAR).lower().replace("none", "null"))

    def key(self, sign: str) -> str:
        """Reads a key, with or without quotes, and the `sign` after it."""
        is_quoted = self.text.startswith(("'", '"', self._quote or '"'), self.position)
        key = self.value() if is_quoted else self.match(_BARE_KEY).strip()
        self.require(sign)
        return str(key)

    def entries(self, closing: str) -> Iterator[None]:
        """Yields at the start of each comma-separated entry, and stops after `closing`."""
        while not self.takes(closing):
            yield
            if not self.takes(","):
                self.require(closing)
                return

    def takes(self, expected: str) -> bool:
        """Skips white space. If `expected` comes next, skips that too and returns True."""
        self.skip_space()
        if found := self.text.startswith(expected, self.position):
            self.position += len(expected)
        return found

    def skip_space(self) -> None:
        self.match(_SPACE)

    def require(self, expected: str) -> None:
        if not self.takes(expected):
            raise ValueError(f"expected {expected}")

    def match(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self.text, self.position)):
            raise ValueError(f"expected {pattern.pattern}")
        self.position = found.end()
        return found.group()


def value_or_text(text: str) -> Any:
    """Parses a text that is a number, boolean, null, list or object. Any other text is returned unchanged."""
    literals = Literals(text)
    try:
        value = literals.value()
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, str) or text[literals.position :].strip() else value


def _unescaped(quoted: str) -> str:
    try:
        return str(json.loads(quoted, strict=False))
    except ValueError:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python warns about an unknown escape, and keeps it
                return str(ast.literal_eval(quoted.replace("\n", r"\n").replace("\r", r"\r")))
        except SyntaxError as error:
            raise ValueError(error.msg) from None
