"""CSV and TSV. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from torchtune_neuron.data.csv_header import ROWS_SEARCHED, HeaderTest, find_header
from torchtune_neuron.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, Skip, open_text
from torchtune_neuron.errors import UserError


def csv_rows(path: Path, is_header: HeaderTest, skip: Skip, encoding: str | None = None) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, encoding) as file:

        def lines() -> Iterator[str]:
            return iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")

        first_lines = list(islice(lines(), ROWS_SEARCHED))
        try:
            above, separator, _ = find_header(first_lines, is_header)
        except BadRow as problem:
            raise UserError(f"{path}: {problem}.") from None
        for number, line in enumerate(first_lines[:above], 1):
            if line.strip(f"{separator} \t\n") and not line.lower().startswith("sep="):
                skip("it lies above the header", f"{path}, line {number}")
        # A space after a separator is part of a cell's text, unless the header is typed that way too.
        is_spaced = any(f"{separator} " in line for line in first_lines[above : above + 1])
        file.seek(0)
        reader = csv.reader(islice(lines(), above, None), delimiter=separator, skipinitialspace=is_spaced, strict=True)
        header: list[str] = []
        while True:
            place = f"{path}, line {above + reader.line_num + 1}"
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                quoting = f'a quote is out of place ({error}). Inside a quoted cell, write each quote twice: ""'
                raise UserError(f"{place}: {TOO_LARGE if 'limit' in str(error) else quoting}.") from None
            if not header:
                require_distinct_names(header := cells, place)
            elif cells == header:
                skip("it repeats the header", place)
            elif "".join(cells).strip():
                yield Row(place, _named(header, cells, separator))


def require_distinct_names(header: list[str], place: str) -> None:
    names = Counter(name.strip().lower() for name in header if name.strip())
    if repeated := [name for name, count in names.items() if count > 1]:
        raise UserError(f"{place}: two columns are named '{repeated[0]}'. Rename one.")


def _named(header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    if "".join(cells[len(header) :]).strip():
        return BadRow(
            f"{len(cells)} cells under {len(header)} columns. Put quotes around text that holds {separator!r}"
        )
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
