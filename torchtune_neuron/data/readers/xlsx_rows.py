"""Reads rows from Excel workbooks."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import openpyxl

from torchtune_neuron.data.readers.csv_header import Columns, HeaderTest, find_header_row, rows_to_search
from torchtune_neuron.data.readers.rows import BadRow, FileOptions, Row, Skip
from torchtune_neuron.data.readers.xlsx_cells import UNSAVED, merged_cells, sheet_rows
from torchtune_neuron.data.readers.xlsx_pictures import has_pictures_below
from torchtune_neuron.utils.errors import UserError, suggest

MAX_UNPACKED_BYTES = 2 << 30


def xlsx_rows(path: Path, is_header: HeaderTest, skip: Skip, options: FileOptions) -> Iterator[Row]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Use CSV.")
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles and extensions that we do not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            yield from _rows(_chosen_sheet(book, path, is_header, skip, options), path, is_header, skip, options)
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, ParseError, OSError, LookupError, ValueError, TypeError) as error:
        raise UserError(
            f"{path} is not a valid Excel workbook ({error}). If it has a password or is an older .xls file, save it "
            "again as .xlsx."
        ) from None


def _chosen_sheet(book: Any, path: Path, is_header: HeaderTest, skip: Skip, options: FileOptions) -> Any:
    if (name := options.sheet) is not None:
        sheets = {sheet.title.strip().lower(): sheet for sheet in book.worksheets}
        if name.strip().lower() not in sheets:
            raise UserError(f"dataset.sheet: {path} has no sheet '{name}'. {suggest(name, book.sheetnames)}")
        return sheets[name.strip().lower()]
    starts = {
        sheet: _first_rows(sheet, options).values() for sheet in book.worksheets if sheet.sheet_state == "visible"
    }
    filled = [sheet for sheet, rows in starts.items() if any(map(any, rows))]
    usable = [sheet for sheet in filled if any(map(is_header, starts[sheet]))] or filled
    if len(usable) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in usable)
        raise UserError(f"{path} has several sheets with data: {titles}. Name one with dataset.sheet.")
    if not usable:
        raise UserError(f"{path} contains no rows.")
    for sheet in book.worksheets:
        if sheet is not usable[0] and (sheet in filled or sheet not in starts):
            skip(
                "it starts another sheet, which is read only if dataset.sheet names it",
                f"{path}, sheet '{sheet.title}'",
            )
    return usable[0]


def _rows(sheet: Any, path: Path, is_header: HeaderTest, skip: Skip, options: FileOptions) -> Iterator[Row]:
    name = f"{path}, sheet '{sheet.title}'"
    try:
        header_row = find_header_row(_first_rows(sheet, options), is_header, options.names_columns).line + 1
    except BadRow as problem:
        raise UserError(f"{name}: {problem}.") from None
    if has_pictures_below(sheet, header_row):
        raise UserError(
            f"{name} has pasted pictures, which cannot be read. Save each one as a file, and put its name in a column "
            "'image' in its place. To use the text alone, delete the pictures or save the sheet as CSV."
        )
    merged, columns = merged_cells(sheet), None
    repeated: dict[int, tuple[int, str]] = {}  # by column: the last row of a merged cell, and its text
    for number, cells, is_hidden in sheet_rows(sheet):
        place = f"{name}, row {number}"
        if number < header_row:
            if "".join(cells.values()).strip():
                skip("it is above the header", place)
        elif columns is None:
            columns = Columns({column: cell for column, cell in cells.items() if cell is not UNSAVED}, is_header, place)
        elif not columns.take_as_header(cells, skip, place):
            repeated = {column: merge for column, merge in repeated.items() if number <= merge[0]}
            repeated |= {
                column: (merged[number, column], cell) for column, cell in cells.items() if (number, column) in merged
            }
            if not any(cell.strip() for column, cell in cells.items() if column in columns.names):
                continue
            if is_hidden and not options.hidden_rows:
                skip("it is hidden or filtered out. Set dataset.hidden_rows=true to read it", place)
                continue
            cells |= {column: cell for column, (_, cell) in repeated.items()}
            yield Row(place, {title: cells.get(column, "") for column, title in columns.names.items()})


def _first_rows(sheet: Any, options: FileOptions) -> dict[int, list[str]]:
    """Returns a sheet's first rows by their numbers from 0, without the columns that are empty in all of them."""
    rows = {
        row.number - 1: {column: cell for column, cell in row.cells.items() if cell is not UNSAVED}
        for row in islice(sheet_rows(sheet), rows_to_search(options.names_columns))
    }
    used = sorted({column for cells in rows.values() for column in cells})
    return {number: [cells.get(column, "") for column in used] for number, cells in rows.items()}
