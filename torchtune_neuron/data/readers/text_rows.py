"""Reads text files: documents, and tables or JSON that were saved with a text file's suffix."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from torchtune_neuron.data.readers.csv_header import (
    ROWS_SEARCHED,
    HeaderTest,
    Record,
    find_header,
    is_name,
    rows_to_search,
)
from torchtune_neuron.data.readers.csv_rows import csv_rows
from torchtune_neuron.data.readers.json_rows import json_rows
from torchtune_neuron.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, FileOptions, Row, Skip, open_text
from torchtune_neuron.utils.errors import UserError

_DOCUMENT_CHARACTERS, _LINES_JUDGED, _TITLE_LINES = 1 << 20, 600, 5
_OPENS_JSON_ROWS = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_SHARE_THAT_FITS = 0.75  # the share of rows that must fit, so that a broken row does not make a table a document
_MIN_ROWS = 3  # for lines without a header to count as a table
# Separators as prose does not write them: with no space after them, and not within a number.
_CELL_BOUNDARIES = {
    "\t": re.compile(r"\t"),
    ";": re.compile(r";(?=\S)"),
    "|": re.compile(r"(?<=[^\s-])\|(?=\S)"),
    ",": re.compile(r"(?<!\d),(?=[^\s\"'\u201d\u2019])|,(?=[^\s\d\"'\u201d\u2019])"),
}


def text_rows(path: Path, is_header: HeaderTest, skip: Skip, options: FileOptions) -> Iterator[Row]:
    if ".md" not in map(str.lower, path.suffixes[-2:]):
        with open_text(path, options.encoding) as file:
            lines = re.findall(r".*\n|.+", file.read(_DOCUMENT_CHARACTERS))[:_LINES_JUDGED]
        if lines and lines[0].startswith("```") and lines[-1].strip() == "```":  # the whole file is in a code fence
            lines.pop()
        if _is_json(lines):
            return json_rows(path, options.encoding)
        if _is_table(path, lines, is_header, options):
            return csv_rows(path, is_header, skip, options)
        if not options.is_document and (first_row := _first_row_without_header(lines)):
            raise _unknown_columns(path, first_row)
    return _document(path, options.encoding)


def _is_json(lines: list[str]) -> bool:
    filled = [line.strip() for line in lines if line.strip()]
    if _OPENS_JSON_ROWS.match("".join(lines)):
        return 2 * sum(line[0] in '{}[]"' for line in filled) > len(filled)
    objects = sum(line.startswith('{"') and line.endswith("}") for line in filled)  # below a title, or in a code fence
    return objects > 1 and 2 * objects > len(filled)


def _is_table(path: Path, lines: list[str], is_header: HeaderTest, options: FileOptions) -> bool:
    """Whether the lines are a table with known columns. Refuses a table whose header has unknown ones."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        header = find_header(lines[: rows_to_search(options.names_columns)], is_header, options.names_columns)
    except BadRow:  # two lines could be the header
        header = find_header(lines[:ROWS_SEARCHED], lambda names: False, False)
    # A Markdown table starts with a bar.
    if header.filled < 2 or (header.separator == "|" and not header.cells[0].strip()):
        return False
    above, below = sum(bool(line.strip()) for line in lines[: header.line]), lines[header.line + 1 :]
    # A column such as `text` is a usable header by itself, but a sentence can have that word between two commas.
    is_known = is_header(header.cells) and not (header.is_spaced and any(is_header([cell]) for cell in header.cells))
    if is_known and not above and header.looks_like_names and not header.is_spaced:
        return True
    rows: list[list[str]] = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        read = [row for row in csv.reader(below, delimiter=header.separator, quoting=quoting) if "".join(row).strip()]
        fitting = [row for row in read if _fits(row, header, is_at_top=not above)]
        if len(fitting) >= _SHARE_THAT_FITS * len(read):
            rows = max(rows, fitting, key=len)
    if is_known and rows and (options.names_columns or above <= max(_TITLE_LINES, len(rows))):
        return True
    full = [row for row in rows if sum(bool(cell.strip()) for cell in row) > 1]
    if options.is_document or header.is_spaced or len(full) < max(2, len(rows) / 2, above):
        return False
    if header.separator != "\t" and not header.looks_like_names:
        return False
    raise _unknown_columns(path, header.cells)


def _fits(row: list[str], header: Record, *, is_at_top: bool) -> bool:
    """Whether a row can belong under a header. Editors trim trailing tabs, so a row may lack its last cells."""
    if len(row) >= len(header.cells):
        return len(row) == len(header.cells)
    has_plain_names = header.looks_like_names and not header.is_spaced
    if len(row) == 1:  # any line of prose would fit too
        return header.separator == "\t" and has_plain_names and is_at_top
    return header.separator == "\t" or has_plain_names


def _first_row_without_header(lines: list[str]) -> list[str] | None:
    """Returns the first row's cells if the lines are a table without a header, such as `sentence;label` lines."""
    filled = [line.strip() for line in lines if line.strip()]
    needed = max(_MIN_ROWS, _SHARE_THAT_FITS * len(filled))
    for separator, boundary in _CELL_BOUNDARIES.items():
        rows = [cells for line in filled if len(cells := boundary.split(line)) > 1]
        if rows and max(Counter(map(len, rows)).values()) >= needed:
            return rows[0]
        # With spaces around the separator, or more of them in the text, only a column of labels shows a table.
        rows = [line.split(separator) for line in filled if separator in line]
        for column in (0, -1):
            labels = [row[column].strip() for row in rows if _may_be_label(row[column], separator, column)]
            if len(labels) >= needed and 1 < len(set(labels)) <= len(labels) / 2:
                return rows[0]
    return None


def _may_be_label(cell: str, separator: str, column: int) -> bool:
    if separator == "," and (column == 0 or cell.startswith(" ")):  # "Yes, ..." and "..., my love" are prose
        return False
    return any(map(str.isalnum, cell)) and is_name(cell.strip())


def _unknown_columns(path: Path, first_row: list[str]) -> UserError:
    return UserError(
        f"{path} looks like a table, but its first row has no known column names: {[cell[:30] for cell in first_row]}. "
        "If it is a table, give it a header, and say which column is which with dataset.columns.prompt=NAME "
        "dataset.columns.completion=NAME. To train on it as one document, set dataset.columns.text=text."
    )


def _document(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yields a file as one document, cut at the end of a line after every million characters."""
    with open_text(path, encoding) as file:
        line = 1
        while text := file.read(_DOCUMENT_CHARACTERS) + file.readline(MAX_ROW_CHARACTERS - _DOCUMENT_CHARACTERS):
            yield Row(f"{path}, line {line}", {"text": text})
            line += text.count("\n")
