"""Tells whether the quotes in a tab-separated file wrap its cells or are part of their text. Both kinds are common."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from torchtune_neuron.data.readers.rows import BadRow


@dataclass
class _Reading:
    lines: int = 0
    rows: int = 0
    misfits: int = 0  # rows with another number of cells than the header
    is_broken: bool = False
    # Whether a quote stands where the other reading explains it better.
    has_odd_quote: bool = False
    first_long_row: int = 0  # the line on which the first row of several lines starts


def is_quoted(
    lines: Callable[[], Iterator[str]], separator: str, is_spaced: bool, first_line: int, most_characters: float
) -> bool:
    """`lines` reads from the header on, which is line `first_line` of the file."""
    header = next(lines(), "")
    if any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in map(str.strip, header.split(separator))):
        return True
    if not any('"' in line for line in _start(lines(), most_characters)):
        return True
    quoted = _with_quoting(lines(), separator, is_spaced, most_characters)
    if quoted.is_broken:
        # A file that has quoting and is damaged gets the error that names its line.
        return _without_quoting(_start(lines(), most_characters), separator).has_odd_quote
    plain = _without_quoting(islice(lines(), quoted.lines), separator)
    if quoted.misfits != plain.misfits:
        return quoted.misfits < plain.misfits
    if quoted.has_odd_quote:
        return False
    if quoted.rows != plain.rows:
        raise BadRow(
            f"line {first_line + quoted.first_long_row} opens a quote that a later line closes, so the file has "
            f"{quoted.rows - 1:,} rows if quotes wrap cells, and {plain.rows - 1:,} if they are text. Set "
            "dataset.quoting (or dataset_val.quoting) to true for the first, as Excel and pandas write, or to false"
        )
    return True


def _start(lines: Iterator[str], characters: float) -> Iterator[str]:
    for line in lines:
        yield line
        if (characters := characters - len(line)) < 0:
            return


def _with_quoting(lines: Iterator[str], separator: str, is_spaced: bool, characters: float) -> _Reading:
    reading, width, own_lines = _Reading(), 0, list[str]()

    def remembered() -> Iterator[str]:
        for line in lines:
            own_lines.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), delimiter=separator, skipinitialspace=is_spaced, strict=True):
            written = "".join(own_lines)
            if len(own_lines) > 1 and not reading.first_long_row:
                reading.first_long_row = reading.lines
            reading.lines += len(own_lines)
            own_lines.clear()
            if written.strip(f"{separator} \n"):
                width = width or len(cells)
                reading.rows += 1
                reading.misfits += len(cells) != width
            # A program that quotes wraps every cell that holds a quote.
            wrapped = ('"' + cell.replace('"', '""') + '"' for cell in cells if '"' in cell)
            reading.has_odd_quote = reading.has_odd_quote or any(cell not in written for cell in wrapped)
            if (characters := characters - len(written)) < 0:
                break
    except csv.Error:
        reading.is_broken = True
    return reading


def _without_quoting(lines: Iterator[str], separator: str) -> _Reading:
    reading, width = _Reading(), 0
    for line in lines:
        if line.strip(f"{separator} \n"):
            cells = line.removesuffix("\n").split(separator)
            width = width or len(cells)
            reading.rows += 1
            if len(cells) != width:
                reading.misfits += 1
                # A piece of a quoted cell, which a separator or a line break has cut.
                reading.has_odd_quote |= any(cell.count('"') % 2 and '"' in (cell[0], cell[-1]) for cell in cells)
    return reading
