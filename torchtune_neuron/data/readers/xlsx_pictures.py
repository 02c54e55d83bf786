"""Finds the pictures that are pasted into a sheet. No cell's text shows them, so they would be left out unnoticed."""

import math
import re
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import iterparse

from openpyxl.packaging.relationship import get_dependents, get_rels_path

from torchtune_neuron.data.readers.xlsx_cells import sheet_elements

_PICTURE_FORMULA = re.compile(r"\b(DISPIMG|IMAGE)\(")  # WPS Office's, and Excel's


def has_pictures_below(sheet: Any, row: int) -> bool:
    """Whether a picture starts below a row, which is counted from 1. One that starts higher is taken for a logo."""
    files = sheet.parent._archive.namelist()
    if not any(name.startswith("xl/media/") for name in files):
        return False
    return any(top > row for rows in (_floating(sheet, files), _in_cells(sheet)) for top in rows)


def _floating(sheet: Any, files: list[str]) -> Iterator[float]:
    archive, links = sheet.parent._archive, get_rels_path(sheet._worksheet_path)
    for link in get_dependents(archive, links) if links in files else ():
        if not (link.Type.endswith("/drawing") and link.target in files):
            continue
        with archive.open(link.target) as drawing:
            for _, anchor in iterparse(drawing):
                if anchor.tag.endswith("Anchor") and anchor.find(".//{*}pic") is not None:
                    top = anchor.findtext("{*}from/{*}row")
                    yield int(top) + 1 if top else math.inf  # one at a fixed distance may be over any row


def _in_cells(sheet: Any) -> Iterator[int]:
    """Excel stores a picture in a cell as the error #VALUE!, with metadata that only newer versions read."""
    number = 0
    for row in sheet_elements(sheet, "row"):
        number = int(row.get("r") or number + 1)
        for cell in row:
            is_placed = cell.get("vm") and cell.findtext("{*}v") == "#VALUE!"
            if is_placed or _PICTURE_FORMULA.search(cell.findtext("{*}f") or ""):
                yield number
