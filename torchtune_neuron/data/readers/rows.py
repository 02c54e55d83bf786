"""A row as read from any source, and the limits on it."""

import gzip
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING = 64
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS >> 20} million characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels"
NAME_THE_ENCODING = (
    "Save the file as UTF-8, or name its encoding with dataset.encoding (or dataset_val.encoding): cp1252 for "
    "Excel's CSV in western Europe and the Americas, utf-16 for its Unicode text"
)

Skip = Callable[[str, str], None]  # called with the reason why a line is skipped, and its location


class BadRow(Exception):
    """Says why one row cannot be used. The code that catches it adds the row's location."""


class Unreadable(str):
    """Describes a cell that has no usable value, such as a spreadsheet error.

    The row is bad only if the cell's column is used.
    """


class FileOptions(NamedTuple):
    """A dataset section's options for reading files."""

    encoding: str | None = None  # None for UTF-8
    sheet: str | None = None
    quoting: bool | None = None
    hidden_rows: bool = False
    names_columns: bool = False  # whether `format` or `columns` names columns, which identifies the header
    is_document: bool = False  # read a text file as one document, even if it looks like a table
    is_streamed: bool = False


class Row(NamedTuple):
    place: str  # such as "chats.jsonl, line 7"
    values: Any  # a BadRow, when the row could not be read
    folder: Path | None = None  # what its paths are relative to. None: it may name no local file

    @property
    def characters(self) -> int:
        """The row's approximate length in a file."""
        return len(str(self.values))


def first_rows(rows: Iterator[tuple[int, Row]], count: int, characters: int) -> list[tuple[int, Row]]:
    """Takes `count` rows, but stops early once they reach `characters` in total."""
    taken = []
    for numbered in islice(rows, count):
        taken.append(numbered)
        if (characters := characters - numbered[1].characters) <= 0:
            break
    return taken


def open_text(path: Path, encoding: str | None = None) -> IO[str]:
    """Opens a text file, which may be gzipped.

    Bytes that do not decode become lone surrogates, so that `require_utf8` can report the row that contains them.
    """
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding or "utf-8-sig", errors="surrogateescape")


def require_value(column: str, cell: Any) -> Any:
    if isinstance(cell, Unreadable):
        raise BadRow(f"'{column}' contains {cell}")
    return cell


def require_utf8(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = ascii(text[max(0, error.start - 20) : error.start + 5])
        raise BadRow(f"the text near {near} is not valid UTF-8. {NAME_THE_ENCODING}") from None


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(json_problem(error)) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        limit_nesting(value)
    return value


def json_problem(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"invalid JSON: {error.msg.removesuffix(' at')} near {near!r}"
    return f"invalid JSON: {error}"


def limit_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)
