"""Text files: documents, and the tables and JSON that are saved under the same suffix."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from torchtune_neuron.data.readers.csv_header import ROWS_SEARCHED, HeaderTest, find_header, rows_to_search
from torchtune_neuron.data.readers.csv_rows import csv_rows
from torchtune_neuron.data.readers.json_rows import json_rows
from torchtune_neuron.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, FileOptions, Row, Skip, open_text
from torchtune_neuron.utils.errors import UserError

_DOCUMENT_CHARACTERS, _LINES_JUDGED, _TITLE_LINES = 1 << 20, 600, 5
_OPENS_JSON_ROWS = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_SHARE_THAT_FITS = 0.75  # of a table's first rows, so that a broken one does not make it a document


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
    return _document(path, options.encoding)


def _is_json(lines: list[str]) -> bool:
    filled = [line.strip() for line in lines if line.strip()]
    if _OPENS_JSON_ROWS.match("".join(lines)):
        return 2 * sum(line[0] in '{}[]"' for line in filled) > len(filled)
    objects = sum(line.startswith('{"') and line.endswith("}") for line in filled)  # below a title, or in a code fence
    return objects > 1 and 2 * objects > len(filled)


def _is_table(path: Path, lines: list[str], is_header: HeaderTest, options: FileOptions) -> bool:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        header = find_header(lines[: rows_to_search(options.names_columns)], is_header, options.names_columns)
    except BadRow:  # two lines could be the header
        header = find_header(lines[:ROWS_SEARCHED], lambda names: False, False)
    if header.filled < 2 or (header.separator == "|" and not header.cells[0].strip()):  # Markdown's tables start so
        return False
    above, below = sum(bool(line.strip()) for line in lines[: header.line]), lines[header.line + 1 :]
    # A column such as `text` is usable alone, and a sentence can hold that word between two commas.
    is_known = is_header(header.cells) and not (header.is_spaced and any(is_header([cell]) for cell in header.cells))
    if is_known and not above and header.is_names and not header.is_spaced:
        return True
    rows: list[list[str]] = []
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        read = [row for row in csv.reader(below, delimiter=header.separator, quoting=quoting) if "".join(row).strip()]
        fitting = [row for row in read if len(row) == len(header.cells)]
        if len(fitting) >= _SHARE_THAT_FITS * len(read):
            rows = max(rows, fitting, key=len)
    if is_known and rows and (options.names_columns or above <= max(_TITLE_LINES, len(rows))):
        return True
    full = [row for row in rows if sum(bool(cell.strip()) for cell in row) > 1]
    if options.is_document or header.is_spaced or len(full) < max(2, len(rows) / 2, above):
        return False
    if header.separator != "\t" and not header.is_names:
        return False
    raise UserError(
        f"{path} looks like a table, but its first row names no known columns: {[cell[:30] for cell in header.cells]}. "
        "If it is one, give it a header, and say which column is which with dataset.columns.prompt=NAME "
        "dataset.columns.completion=NAME. To train on it as one document, set dataset.columns.text=text."
    )


def _document(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yields a file as one document, cut at the end of a line every million characters."""
    with open_text(path, encoding) as file:
        line = 1
        while text := file.read(_DOCUMENT_CHARACTERS) + file.readline(MAX_ROW_CHARACTERS - _DOCUMENT_CHARACTERS):
            yield Row(f"{path}, line {line}", {"text": text})
            line += text.count("\n")
