"""A stream that is sorted by its answers would give steps of one answer, so it is shuffled as a whole, on disk."""

import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from torchtune_neuron.data.encoding.answer_digests import message_key
from torchtune_neuron.data.readers.csv_header import HeaderTest
from torchtune_neuron.data.readers.rows import BadRow, Row, Skip
from torchtune_neuron.data.shapes.examples import Chat, Pair
from torchtune_neuron.data.shapes.marks import LeftOut, Refused
from torchtune_neuron.data.shapes.shape_reader import ShapeReader

MOST_BYTES = 1 << 29
_FEWEST_ROWS, _ROWS_SAMPLED = 100, 10_000
_SHORTEST_MEAN_RUN = 20  # of rows with one label, for them to count as sorted


class Labels:
    """How the answers of some rows, and the labels beside them, follow one another."""

    def __init__(self, rows: Iterable[Row], shapes: ShapeReader) -> None:
        self.are_sorted = self.are_alike = False
        for labels in zip(*filter(None, (_labels_of(row, shapes) for row in rows)), strict=True):
            counts, total = Counter(labels), len(labels)
            if total < _FEWEST_ROWS or counts.keys() == {None}:
                continue
            changes = sum(first != second for first, second in pairwise(labels))
            changes_if_shuffled = total - sum(count * count for count in counts.values()) / total
            if changes_if_shuffled < _SHORTEST_MEAN_RUN:
                self.are_alike = True  # so only later rows can tell
            elif changes * _SHORTEST_MEAN_RUN <= total and changes * 5 <= changes_if_shuffled:
                self.are_sorted = True


def _labels_of(row: Row, shapes: ShapeReader) -> tuple[int | None, str | None] | None:
    try:
        example = shapes.read(row.values)[0]
    except (BadRow, LeftOut, Refused):  # it is dealt with when a step meets it
        return None
    chat = example.chosen if isinstance(example, Pair) else example
    if not isinstance(chat, Chat) or not chat.messages:
        return None
    named = row.values if isinstance(row.values, dict) else {}
    label = next((value for name, value in named.items() if name.strip().lower() == "label"), chat.label)
    return hash(message_key(chat.messages[-1])), None if label is None else repr(label)


class RowsOnDisk:
    """A source's rows, up to `MOST_BYTES`, in a temporary file from which they are read in any order."""

    def __init__(self, source: Any, is_header: HeaderTest) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._starts, self._skipped, self._seed = array("q"), list[tuple[str, str]](), 0
        self.is_whole = False
        for numbered in source.rows(is_header, lambda reason, place: self._skipped.append((reason, place))):
            if (start := self._file.tell()) > MOST_BYTES:
                return
            self._starts.append(start)
            pickle.dump(numbered, self._file)
        self.is_whole = True

    def spread(self) -> Iterator[Row]:
        """Some rows, evenly spaced and in their order."""
        return (self._at(start)[1] for start in self._starts[:: max(1, len(self._starts) // _ROWS_SAMPLED)])

    def shuffle_parts(self, seed: int) -> None:
        self._seed = seed

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        for reason, place in self._skipped:
            skip(reason, place)
        for index in np.random.RandomState(self._seed).permutation(len(self._starts)):
            yield self._at(self._starts[index])

    def _at(self, start: int) -> tuple[int, Row]:
        self._file.seek(start)
        return pickle.load(self._file)
