"""Detects a stream that is sorted by its answers, and shuffles it on disk. Otherwise a step would see one answer."""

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

MAX_BYTES = 1 << 29
_MIN_ROWS, _ROWS_SAMPLED = 100, 10_000
_SHORTEST_MEAN_RUN = 20  # rows count as sorted if runs of one label are this long on average


class Labels:
    """Whether the answers of some rows, or their `label` column, are sorted (`are_sorted`) or nearly all equal."""

    def __init__(self, rows: Iterable[Row], shapes: ShapeReader) -> None:
        self.are_sorted = self.are_alike = False
        for labels in zip(*filter(None, (_labels_of(row, shapes) for row in rows)), strict=True):
            counts, total = Counter(labels), len(labels)
            if total < _MIN_ROWS or counts.keys() == {None}:
                continue
            changes = sum(first != second for first, second in pairwise(labels))
            changes_if_shuffled = total - sum(count * count for count in counts.values()) / total
            if changes_if_shuffled < _SHORTEST_MEAN_RUN:
                self.are_alike = True  # only later rows can show whether the source is sorted
            elif changes * _SHORTEST_MEAN_RUN <= total and changes * 5 <= changes_if_shuffled:
                self.are_sorted = True


def _labels_of(row: Row, shapes: ShapeReader) -> tuple[int | None, str | None] | None:
    """Returns a hash of a row's last answer without its reasoning, and the row's label. None if it is not a chat."""
    try:
        example = shapes.read(row.values)[0]
    except (BadRow, LeftOut, Refused):  # the row is reported when a step reads it
        return None
    chat = example.chosen if isinstance(example, Pair) else example
    if not isinstance(chat, Chat) or not chat.messages:
        return None
    named = row.values if isinstance(row.values, dict) else {}
    label = next((value for name, value in named.items() if name.strip().lower() == "label"), chat.label)
    return hash(message_key(chat.messages[-1] | {"images": ()})), None if label is None else repr(label)


class RowsOnDisk:
    """A source's rows, up to `MAX_BYTES`, copied to a temporary file from which they can be read in any order."""

    def __init__(self, source: Any, is_header: HeaderTest) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._starts, self._skipped, self._seed = array("q"), list[tuple[str, str]](), 0
        self.is_complete = False
        for numbered in source.rows(is_header, lambda reason, place: self._skipped.append((reason, place))):
            if (start := self._file.tell()) > MAX_BYTES:
                return
            self._starts.append(start)
            pickle.dump(numbered, self._file)
        self.is_complete = True

    def spread(self) -> Iterator[Row]:
        """Yields an evenly spaced sample of the rows, in their original order."""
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
