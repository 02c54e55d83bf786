"""Reads the text that each cell of a sheet displays. Empty cells are never visited, so a distant cell costs nothing."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse

from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils import range_boundaries
from openpyxl.utils.datetime import to_excel
from openpyxl.worksheet._reader import WorkSheetParser

from torchtune_neuron.data.readers.rows import Unreadable
from torchtune_neuron.data.readers.xlsx_dates import CannotShow
from torchtune_neuron.data.readers.xlsx_formats import shown_number, shown_text

# Excel escapes control characters. openpyxl has already undone the escape of text that only looks like one.
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")
# openpyxl's copy of the accounting format lacks its semicolons.
_BUILT_IN = BUILTIN_FORMATS | {44: BUILTIN_FORMATS[44].replace(")_(", ");_(")}
_MAX_ROWS = 1 << 20  # Excel's own limit
UNSAVED = Unreadable("a formula whose result was not saved. Open and save the file")


class SheetRow(NamedTuple):
    number: int  # from 1
    cells: dict[int, str]  # by column, from 0
    is_hidden: bool


def sheet_rows(sheet: Any) -> Iterator[SheetRow]:
    """Yields the rows that are not empty."""
    book = sheet.parent
    parser = WorkSheetParser(None, sheet._shared_strings, data_only=True)

    @cache
    def style_of(style: int) -> str:
        number = book._cell_styles[style].numFmtId
        if number >= BUILTIN_FORMATS_MAX_SIZE:
            return book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE]
        return _BUILT_IN.get(number, f"[regional format {number}]")

    for element in sheet_elements(sheet, "row"):
        number, parsed = parser.parse_row(element)
        parser.row_dimensions.clear()
        if number > _MAX_ROWS:
            raise ValueError(f"a sheet has more than {_MAX_ROWS:,} rows")
        cells = {}
        for cell, written in zip(parsed, element, strict=True):
            if cell["value"] is not None:
                if text := _cell_text(cell, style_of(cell["style_id"] or 0), book.epoch):
                    cells[cell["column"] - 1] = text
            elif written.find("{*}f") is not None and written.get("t") not in ("str", "inlineStr"):
                cells[cell["column"] - 1] = UNSAVED
        if cells:
            yield SheetRow(number, cells, element.get("hidden") in ("1", "true") or float(element.get("ht") or 1) == 0)


def merged_cells(sheet: Any) -> dict[tuple[int, int], int]:
    """Maps each merged range's first row and column to its last row."""
    bounds = (range_boundaries(element.get("ref", "")) for element in sheet_elements(sheet, "mergeCell"))
    return {(first, column - 1): last for column, first, _, last in bounds}


def sheet_elements(sheet: Any, wanted: str) -> Iterator[Element]:
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            kind = element.tag.rpartition("}")[2]
            if kind == wanted and element.tag.endswith(f"/main}}{kind}"):  # a drawing has rows too
                yield element
            if kind == "row":
                element.clear()


def _cell_text(cell: dict[str, Any], style: str, epoch: Any) -> str:
    value = cell["value"]
    if cell["data_type"] == "e":
        return Unreadable(f"the error {value}")
    if isinstance(value, str):
        text = _ESCAPED.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
        return shown_text(text, style) if text else ""
    if isinstance(value, bool):
        return str(value).upper()
    try:
        return shown_number(value if isinstance(value, int | float) else to_excel(value, epoch), style, epoch)
    except CannotShow:
        return Unreadable(
            f"{value} in the number format '{style}', which is not supported. Change the format, or save as CSV"
        )
