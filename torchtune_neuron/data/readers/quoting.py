"""Detects whether the quotes in a tab-separated file wrap its cells or are part of their text. Both are common."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from torchtune_neuron.data.readers.rows import BadRow


@dataclass
class _Reading:
    """The result of parsing a file in one way: with quoting or without."""

    lines: int = 0
    rows: int = 0
    misfits: int = 0  # rows whose number of cells differs from the header's
    is_broken: bool = False
    # Whether some quote is better explained by the other way of parsing.
    has_odd_quote: bool = False
    first_long_row: int = 0  # the line on which the first row of several lines starts


def is_quoted(
    lines: Callable[[], Iterator[str]], separator: str, is_spaced: bool, first_line: int, max_characters: float
) -> bool:
    """Whether quotes wrap the cells, judged from at most `max_characters`.

    `lines` reads the file from its header, which is on line `first_line`.
    """
    header = next(lines(), "")
    if any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in map(str.strip, header.split(separator))):
        return True
    if not any('"' in line for line in _start(lines(), max_characters)):
        return True
    quoted = _with_quoting(lines(), separator, is_spaced, max_characters)
    if quoted.is_broken:
        # A damaged file with quoting is still read as quoted, so that the error names the damaged line.
        return _without_quoting(_start(lines(), max_characters), separator).has_odd_quote
    plain = _without_quoting(islice(lines(), quoted.lines), separator)
    if quoted.misfits != plain.misfits:
        return quoted.misfits < plain.misfits
    if quoted.has_odd_quote:
        return False
    if quoted.rows != plain.rows:
        raise BadRow(
            f"line {first_line + quoted.first_long_row} opens a quote that a later line closes, so the file has "
            f"{quoted.rows - 1:,} rows if quotes wrap cells, and {plain.rows - 1:,} if they are text. Set "
            "dataset.quoting (or dataset_val.quoting) to true if they wrap cells, as in files from Excel and "
            "pandas, or to false if they are text"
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
                if len(cells) != width:
                    reading.misfits += 1
            # A program that writes quoting wraps every cell that contains a quote.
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
                # Look for a fragment of a quoted cell, cut off by a separator or a line break.
                reading.has_odd_quote |= any(cell.count('"') % 2 and '"' in (cell[0], cell[-1]) for cell in cells)
    return reading
