"""Reads CSV and TSV files. Every cell stays text."""

import csv
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from torchtune_neuron.data.readers.csv_header import Columns, HeaderTest, find_header, rows_to_search
from torchtune_neuron.data.readers.error_cells import checked_cell
from torchtune_neuron.data.readers.quoting import is_quoted
from torchtune_neuron.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, FileOptions, Row, Skip, open_text
from torchtune_neuron.utils.errors import UserError

_STREAM_CHARACTERS_EXAMINED = 1 << 25  # a stream's quoting is detected from its start
_LONGEST_HEADER = 100_000


def csv_rows(path: Path, is_header: HeaderTest, skip: Skip, options: FileOptions) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, options.encoding) as file:

        def lines(start: int) -> Iterator[str]:
            file.seek(0)
            # Files joined with `cat` keep their byte-order marks.
            read = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
            return (line.removeprefix("\ufeff") for line in islice(read, start, None))

        first_lines = [line[:_LONGEST_HEADER] for line in islice(lines(0), rows_to_search(options.names_columns))]
        try:
            above, separator, names = find_header(first_lines, is_header, options.names_columns)
            if len(names) == 1 and path.name.lower().removesuffix(".gz").endswith(".tsv"):
                separator = "\t"
            # A space after a separator is part of the cell's text, unless the header has such spaces too.
            is_spaced = any(f"{separator} " in line for line in first_lines[above : above + 1])
            quoting = options.quoting
            if quoting is None:
                max_characters = _STREAM_CHARACTERS_EXAMINED if options.is_streamed else math.inf
                quoting = separator in ",;" or is_quoted(
                    lambda: lines(above), separator, is_spaced, above + 1, max_characters
                )
        except BadRow as problem:
            raise UserError(f"{path}: {problem}.") from None
        for number, line in enumerate(first_lines[:above], 1):
            if line.strip(f"{separator} \t\n") and not line.lower().startswith("sep="):
                skip("it is above the header", f"{path}, line {number}")
        reader = csv.reader(
            lines(above),
            delimiter=separator,
            skipinitialspace=is_spaced,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        )
        columns, is_fenced = None, any(line.startswith("```") for line in first_lines[:above])
        while True:
            place = f"{path}, line {above + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                misplaced = (
                    f'a quote is out of place ({error}). Inside a quoted cell, write each quote twice: "". If quotes '
                    "are only text in this file, set dataset.quoting (or dataset_val.quoting) to false"
                )
                raise UserError(f"{place}: {TOO_LARGE if 'limit' in str(error) else misplaced}.") from None
            if columns is None:
                columns = Columns(dict(enumerate(cells)), is_header, place)
            elif is_fenced and cells == ["```"]:
                skip("it closes a code fence", place)
            elif "".join(cells).strip() and not columns.take_as_header(dict(enumerate(cells)), skip, place):
                yield Row(place, _named(columns, cells, separator))


def _named(columns: Columns, cells: list[str], separator: str) -> dict[str, str] | BadRow:
    if "".join(cells[columns.width :]).strip():
        return BadRow(
            f"{len(cells)} cells under {columns.width} columns. Put quotes around text that contains {separator!r}"
        )
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    return {name: checked_cell(cells[column]) for column, name in columns.names.items() if column < len(cells)}
