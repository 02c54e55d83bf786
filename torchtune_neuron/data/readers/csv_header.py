"""Finds a CSV file's header and separator. Only a title or notes may be above the header, never a row of the table."""

import csv
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from torchtune_neuron.data.readers.rows import BadRow, Skip
from torchtune_neuron.utils.errors import UserError

_SEPARATORS = ",\t;|"
ROWS_SEARCHED, _ROWS_SEARCHED_BY_NAME, _TITLE_ROWS = 30, 500, 5
_LONGEST_NAME = 200
_NAME = re.compile(r"\s*(\S+ ?){0,3}")

HeaderTest = Callable[[list[str]], bool]


class Record(NamedTuple):
    """One row of a file, as it parses with one separator."""

    line: int  # the line on which it starts, from 0
    separator: str
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as in prose."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def looks_like_names(self) -> bool:
        return all(map(is_name, self.cells))


def is_name(cell: str) -> bool:
    """Whether a cell looks like a column name or a label: at most three words, and not a sentence."""
    return len(cell) < 40 and bool(_NAME.fullmatch(cell)) and not cell.endswith((".", "?", "!"))


class Columns:
    """A table's column names. In concatenated tables the header repeats, and the rows below follow its new order."""

    def __init__(self, cells: dict[int, str], is_header: HeaderTest, place: str) -> None:
        """`cells` maps each column's number to its header cell."""
        self._is_header = is_header
        self._first_spellings = {_normalized(name): name for name in cells.values() if name.strip()}
        self._set(cells, place)

    def take_as_header(self, cells: dict[int, str], skip: Skip, place: str) -> bool:
        """If a row repeats the header, takes its column names and returns True.

        The repeat may differ in case and order, and may add, drop or rename columns.
        """
        filled = [cell for cell in cells.values() if cell.strip()]
        if any(len(cell) > _LONGEST_NAME and cell not in self._first_spellings.values() for cell in filled):
            return False
        names = set(map(_normalized, filled))
        if len(names) < len(filled):
            return False
        if names != self._first_spellings.keys() and not (self._resembles_header(cells) and self._is_header(filled)):
            return False
        before = self.names
        self._set(cells, place)
        skip(
            "it repeats the header"
            if self.names == before
            else "it repeats the header, with changes that apply to the rows below",
            place,
        )
        return True

    def _resembles_header(self, cells: dict[int, str]) -> bool:
        """Whether a row has several of the header's names, or one in its usual column, and only names beside them."""
        names = {column: _normalized(cell) for column, cell in cells.items() if cell.strip()}
        shared = {column: name for column, name in names.items() if name in self._first_spellings}
        if not shared or len(names) < 2:
            return False
        added = [name for name in names.values() if name not in self._first_spellings]
        if len(shared) > 1:
            has_all = len(shared) == len(self._first_spellings)
            return has_all or not any(re.fullmatch(r"[\d.,/: -]+", name) for name in added)
        ((column, name),) = shared.items()
        is_in_place = _normalized(self.names.get(column, "")) == name
        return is_in_place and all(is_name(name) and name[0].isalpha() for name in added)

    def _set(self, cells: dict[int, str], place: str) -> None:
        counts = Counter(name.strip().lower() for name in cells.values() if name.strip())
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise UserError(f"{place}: two columns are named '{repeated[0]}'. Rename one.")
        self.width = max(cells, default=-1) + 1
        self.names = {
            column: self._first_spellings.get(_normalized(name), name) for column, name in cells.items() if name.strip()
        }


def _normalized(name: str) -> str:
    return name.strip().lower()


def rows_to_search(is_named: bool) -> int:
    """Returns how many rows to search for a header. `is_named` says whether the config names the columns."""
    return _ROWS_SEARCHED_BY_NAME if is_named else ROWS_SEARCHED


def find_header(lines: list[str], is_header: HeaderTest, is_named: bool) -> Record:
    """Returns the first line whose cells are usable column names, or else the first that has several cells."""
    return _header_among({separator: _records(lines, separator) for separator in _SEPARATORS}, is_header, is_named)


def find_header_row(rows: dict[int, list[str]], is_header: HeaderTest, is_named: bool) -> Record:
    """Like `find_header`, for rows that are already split into cells. The keys of `rows` count from 0."""
    records = (Record(line, ",", cells) for line, cells in rows.items())
    return _header_among({",": {record.line: record for record in records if record.filled}}, is_header, is_named)


def _header_among(tables: dict[str, dict[int, Record]], is_header: HeaderTest, is_named: bool) -> Record:
    records = sorted(
        (record for table in tables.values() for record in table.values()), key=lambda r: (r.line, -r.filled)
    )
    header: Record | None = None
    doubtful = None
    for record in records:
        if header and record.line > header.line + ROWS_SEARCHED:
            break
        if any("\t" in cell.strip() for cell in record.cells) or not is_header(record.cells):
            continue
        # A column such as `text` is a usable header by itself, but a sentence can have that word between two commas.
        is_weak = any(is_header([cell]) for cell in record.cells)
        if (
            is_weak
            and record.line > records[0].line
            and (record.is_spaced or not record.looks_like_names)
            and record.filled > 1
        ):
            continue
        # Anything above the columns that the config names is notes, even if it looks like a table.
        if (header or not is_named) and (rival := _table_above(record, tables, is_weak)):
            doubtful = doubtful or (rival, record)
        # A title such as "Text" can pass for a header of one column.
        elif header is None or (record.filled > header.filled and record.looks_like_names and not record.is_spaced):
            header = record
            if not is_weak and not record.is_spaced:
                break
    if header is None and doubtful:
        rival, record = doubtful
        raise BadRow(
            f"line {rival.line + 1} and line {record.line + 1} could each be the header. To use line {rival.line + 1}, "
            f"map its columns {[cell[:30] for cell in rival.cells[:30]]} with dataset.columns.prompt=NAME "
            f"dataset.columns.completion=NAME. To use line {record.line + 1}, delete the lines above it, or map its "
            "columns in the same way"
        )
    several = [record for record in records if record.filled > 1 and record.line < records[0].line + ROWS_SEARCHED]
    # A title may have several cells too, but fewer than the header, and an empty line separates the two.
    for index, candidate in enumerate(several[1:], 1):
        is_set_apart = (
            candidate.line - 1 not in tables[candidate.separator]
            and candidate.looks_like_names
            and not candidate.is_spaced
        )
        if is_set_apart and index <= _TITLE_ROWS and all(title.filled < candidate.filled for title in several[:index]):
            return header or candidate
    likeliest = [candidate for candidate in several if not candidate.is_spaced and candidate.line < several[0].line + 3]
    return header or [*likeliest, *several, *records, Record(0, ",", [])][0]


def _records(lines: list[str], separator: str) -> dict[int, Record]:
    """Parses the records that are not empty, and returns them by the line on which they start."""
    reader, records, line = csv.reader((line_text[:100_000] for line_text in lines), delimiter=separator), {}, 0
    for cells in reader:
        if "".join(cells).strip():
            records[line] = Record(line, separator, cells)
        line = reader.line_num
    return records


def _table_above(header: Record, tables: dict[str, dict[int, Record]], is_weak: bool) -> Record | None:
    """Returns the first line of an earlier table in which `header` would be a row, or be inside a quoted cell."""
    for separator, table in tables.items():
        above = [record for record in table.values() if record.line < header.line and record.filled > 1]
        own = table.get(header.line)
        if above := [record for record in above if own is None or len(record.cells) == len(own.cells)]:
            if own is None or separator != header.separator:
                return above[0]
            is_set_apart = header.line - 1 not in table and (header.looks_like_names or not is_weak)
            is_title = len(above) == 1 and (not is_weak or (above[0].is_spaced and not header.is_spaced))
            if not (is_title or is_set_apart):
                return above[0]
    return None
