"""Reads JSONL files and JSON arrays one row at a time. Values keep their JSON types."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from torchtune_neuron.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Row,
    json_problem,
    limit_nesting,
    open_text,
    parse_json,
)
from torchtune_neuron.utils.errors import UserError

_BLOCK = 1 << 20
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_KEYS_OF_A_CELL = {"role", "from", "text", "parts", "messages"}
_SAVE_AS_RECORDS = "Save it with to_json(orient='records', lines=True)"


def json_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    rows = _values(path, encoding)
    first = list(islice(rows, 2))
    for row in chain(first, rows):
        if _is_a_table(row.values, is_alone=len(first) == 1):
            raise UserError(f"{row.place} contains a whole table, as pandas writes it by default. {_SAVE_AS_RECORDS}.")
        if len(first) == 1 and isinstance(row.values, BadRow) and str(row.values) == TOO_LARGE:
            raise UserError(f"{row.place}: {TOO_LARGE}. If it contains a whole table: {_SAVE_AS_RECORDS}.")
        yield row


def _is_a_table(value: Any, *, is_alone: bool) -> bool:
    """Whether a value is a whole table in one of pandas' layouts. `is_alone` says that it is the file's only value."""
    if not isinstance(value, dict) or not value:
        return False
    columns = list(value.values())
    if isinstance(first := columns[0], dict) and all(isinstance(column, dict) for column in columns):
        is_indexed = all(key.isdecimal() for key in first) or (is_alone and not first.keys() & _KEYS_OF_A_CELL)
        return bool(first) and all(column.keys() == first.keys() for column in columns) and is_indexed
    if not is_alone:
        return False
    is_listed = all(isinstance(column, list) and column and len(column) == len(first) for column in columns)
    is_listed = is_listed and any(isinstance(column[0], str | list) for column in columns)
    return is_listed or ("data" in value and bool(value.keys() & {"columns", "schema"}))


def _values(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yields a file's values. The content decides the layout, since both suffixes are used for both."""
    with open_text(path, encoding) as file:
        start = file.read(_BLOCK).lstrip()
        file.seek(0)
        first_line, _, rest = start.partition("\n")
        is_array = start.startswith("[") and not (first_line.rstrip().endswith("]") and rest.strip())
        is_indented = first_line.strip() == "{" or (first_line.startswith("{") and rest[:1] in (" ", "\t"))
        spans_lines = is_array or (is_indented and not _parses(first_line))
        yield from _multiline_values(file, path, is_array) if spans_lines else _lines(file, path)


def _parses(line: str) -> bool:
    try:
        parse_json(line)
    except BadRow:
        return False
    return True


def _lines(file: IO[str], path: Path) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        place = f"{path}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Row(place, BadRow(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = file.readline(_BLOCK)
        # Files joined with `cat` keep their byte-order marks.
        elif line := line.lstrip("\ufeff").strip().removesuffix(","):
            try:
                yield Row(place, parse_json(line))
            except BadRow as problem:
                yield Row(place, problem)


def _multiline_values(file: IO[str], path: Path, is_array: bool) -> Iterator[Row]:
    """Yields values that may span lines. A syntax error ends the file, since the next row cannot be found."""
    decode = json.JSONDecoder().raw_decode
    text = file.read(_BLOCK)
    position = text.index("[") + 1 if is_array else 0
    line, item = 1 + text.count("\n", 0, position), 0
    while True:
        start = _BETWEEN_ROWS.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        if is_array and text.startswith("]", start):
            if (text[start + 1 :] + file.read(_BLOCK)).strip():
                raise UserError(f"{path}, line {line}: there is more text after the array. Keep one array in a file.")
            return
        try:
            value, position = decode(text, start)
        except RecursionError:
            raise UserError(f"{path}, line {line}: {TOO_DEEP}.") from None
        except ValueError as error:
            pending = len(text) - start
            if pending <= MAX_ROW_CHARACTERS and (more := file.read(max(_BLOCK, pending))):
                text, position = text[start:] + more, 0
                continue
            if not pending and not is_array:
                return
            at = getattr(error, "pos", start)
            ran_out = at > len(text) - 10 or "Unterminated" in str(error)
            problem = TOO_LARGE if ran_out and pending > MAX_ROW_CHARACTERS else json_problem(error)
            line += text.count("\n", start, at)
            raise UserError(f"{path}, line {line}: {problem if pending else 'the array is never closed'}.") from None
        item += 1
        try:
            if position - start > MAX_ROW_CHARACTERS:
                raise BadRow(TOO_LARGE)
            limit_nesting(value)
        except BadRow as problem:
            value = problem
        yield Row(f"{path}, line {line} (item {item})", value)
        line += text.count("\n", start, position)
