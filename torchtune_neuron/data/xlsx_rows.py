"""Excel's workbooks."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError, iterparse

import openpyxl
from openpyxl.utils import get_column_letter, range_boundaries

from torchtune_neuron.data.csv_header import ROWS_SEARCHED, HeaderTest, Record, find_header_row
from torchtune_neuron.data.csv_rows import require_distinct_names
from torchtune_neuron.data.rows import BadRow, Row, Skip, Unreadable
from torchtune_neuron.data.xlsx_cells import cell_text
from torchtune_neuron.errors import UserError, suggest

MAX_UNPACKED_BYTES = 2 << 30
_MAX_ROWS = 1 << 20  # Excel's own limit


def xlsx_rows(path: Path, is_header: HeaderTest, skip: Skip, sheet_name: str | None) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Use CSV.")
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            yield from _rows(_chosen_sheet(book, path, is_header, skip, sheet_name), path, is_header, skip)
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, ParseError, OSError, LookupError, ValueError, TypeError) as error:
        raise UserError(
            f"{path} is not a whole Excel workbook ({error}). If it has a password or is an older .xls file, save it "
            "again as .xlsx."
        ) from None


def _chosen_sheet(book: Any, path: Path, is_header: HeaderTest, skip: Skip, name: str | None) -> Any:
    if name is not None:
        sheets = {sheet.title.strip().lower(): sheet for sheet in book.worksheets}
        if name.strip().lower() not in sheets:
            raise UserError(f"dataset.sheet: {path} has no sheet '{name}'. {suggest(name, book.sheetnames)}")
        return sheets[name.strip().lower()]
    starts = {sheet: _first_rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    filled = [sheet for sheet, rows in starts.items() if any(map(any, rows))]
    usable = [sheet for sheet in filled if any(map(is_header, starts[sheet]))] or filled
    if len(usable) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in usable)
        raise UserError(f"{path} has several sheets with data: {titles}. Name one with dataset.sheet.")
    if not usable:
        raise UserError(f"{path} holds no rows.")
    for sheet in book.worksheets:
        if sheet is not usable[0] and (sheet in filled or sheet not in starts):
            skip("it starts another sheet, which dataset.sheet would choose", f"{path}, sheet '{sheet.title}'")
    return usable[0]


def _rows(sheet: Any, path: Path, is_header: HeaderTest, skip: Skip) -> Iterator[Row]:
    name = f"{path}, sheet '{sheet.title}'"
    try:
        above, _, header = find_header_row(_first_rows(sheet), is_header)
    except BadRow as problem:
        raise UserError(f"{name}: {problem}.") from None
    require_distinct_names(header, f"{name}, row {above + 1}")
    unsaved, merged = _formulas_and_merges(sheet)
    repeated: dict[int, tuple[int, str]] = {}  # by column: the last row of a merged cell, and its text
    for number, cells in enumerate(_texts(sheet, len(header)), 1):
        place = f"{name}, row {number}"
        if number <= above + 1:
            if number <= above and Record(0, ",", cells).filled:
                skip("it lies above the header", place)
            continue
        cells = (cells + [""] * len(header))[: len(header)]
        for column in range(len(cells)) if unsaved or merged else ():
            if f"{get_column_letter(column + 1)}{number}" in unsaved:
                cells[column] = Unreadable("a formula whose result was not saved. Open and save the file")
            if last := merged.get((number, column + 1)):
                repeated[column] = last, cells[column]
            elif column in repeated and number <= repeated[column][0]:
                cells[column] = repeated[column][1]
        if cells == header:
            skip("it repeats the header", place)
        elif "".join(cells).strip():
            yield Row(place, {name: cell for name, cell in zip(header, cells, strict=True) if name.strip()})


def _texts(sheet: Any, width: int | None = None) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs write a wrong size
    for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
        if number > _MAX_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
        yield [cell_text(cell) for cell in row]


def _first_rows(sheet: Any) -> list[list[str]]:
    rows = list(islice(_texts(sheet), ROWS_SEARCHED))
    width = max((column + 1 for row in rows for column, cell in enumerate(row) if cell), default=0)
    return [(row + [""] * width)[:width] for row in rows]


def _formulas_and_merges(sheet: Any) -> tuple[set[str], dict[tuple[int, int], int]]:
    """What openpyxl's streaming reader leaves out: formulas without a result, and the last row of each merged cell."""
    unsaved, merged = set(), {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            kind = element.tag.rpartition("}")[2]
            if kind == "c" and element.find("{*}f") is not None:
                if not element.findtext("{*}v") and element.get("t") not in ("str", "inlineStr"):
                    unsaved.add(element.get("r", ""))
            elif kind == "mergeCell":
                column, first, _, last = range_boundaries(element.get("ref", ""))
                merged[first, column] = last
            elif kind == "row":
                element.clear()
    return unsaved, merged
