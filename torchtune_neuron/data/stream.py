"""One source's samples, tokenized as they are asked for, from a place that can be stored."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from torchtune_neuron.data.encoding import Encoder
from torchtune_neuron.data.report import Report
from torchtune_neuron.data.rows import Row, first_rows
from torchtune_neuron.data.sample import Sample
from torchtune_neuron.seeds import derive_seed

# Rows are shuffled within a window, before they are tokenized. A stored place counts on these numbers.
_WINDOW_ROWS, _WINDOW_CHARACTERS = 10_000, 1 << 25
_ROWS_THAT_SHOW_LOSSES = 1000


@dataclass
class Place:
    lap: int = 0  # times that the source has been read to its end
    window: int = 0  # the rows before the current window
    row: int = 0  # of the window, in its shuffled order
    rows: int = 0  # from there, which are tokenized and in use
    used: int = 0  # of their samples
    report: Report = field(default_factory=Report)  # of the first lap, up to `row`


class Stream:
    def __init__(self, name: str, source: Any, encoder: Encoder, seed: int | None, most_lost: float) -> None:
        """Without a seed, rows keep their order."""
        self._name, self._source, self._encoder, self._seed, self._most_lost = name, source, encoder, seed, most_lost
        self.seek(None)

    @property
    def lap(self) -> int:
        return self._place.lap

    def place(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self._place) | {"report": vars(self._place.report)})

    def seek(self, stored: dict[str, Any] | None) -> None:
        """Goes to a stored place, or the start. The rows before it are read past, and not tokenized."""
        stored = copy.deepcopy(stored or {})
        stored["report"] = Report(**stored.get("report", {}))
        self._place = Place(**stored)
        self._rows: Iterator[tuple[int, Row]] | None = None
        self._window: list[tuple[int, Row]] = []
        self._ready: list[Sample] = []
        self._report = self._place.report  # with the rows in use

    def peek(self, wanted: int = 1) -> Sample | None:
        """The next sample, or None at the end of a lap. It tokenizes up to `wanted` rows at once."""
        place = self._place
        if self._rows is None:
            self._open()
        while place.used == len(self._ready):
            place.row, place.rows, place.used, place.report, self._ready = (
                place.row + place.rows,
                0,
                0,
                self._report,
                [],
            )
            if place.row == len(self._window):
                place.window, place.row = place.window + len(self._window), 0
                self._read_window(counts=True)
                if not self._window:
                    return None
            self._tokenize(min(wanted, len(self._window) - place.row))
        return self._ready[place.used]

    def advance(self) -> None:
        self._place.used += 1

    def next_lap(self) -> None:
        self._report.refuse_if_too_few(self._name, self._most_lost)
        self.seek({"lap": self.lap + 1, "report": vars(self._report)})

    def announce(self) -> None:
        self._report.announce(f"{self._name}, as far as it was read")

    def _open(self) -> None:
        place, self._counts = self._place, False
        if self._seed is not None:
            self._source.shuffle_parts(derive_seed(self._seed, place.lap) % 2**32)
        self._rows = islice(self._source.rows(self._encoder.shapes.is_header, self._skip), place.window, None)
        self._read_window(counts=not (place.window or place.row or place.rows))
        place.row = min(place.row, len(self._window))  # the file may have changed, which a resume warns of
        self._tokenize(min(place.rows, len(self._window) - place.row))
        place.used = min(place.used, len(self._ready))

    def _skip(self, reason: str, where: str) -> None:
        if self._counts and not self.lap:
            self._report.skip(reason, where)

    def _read_window(self, *, counts: bool) -> None:
        assert self._rows is not None
        self._counts, self._window = counts, []
        self._window = first_rows(self._rows, _WINDOW_ROWS, _WINDOW_CHARACTERS)
        if self._seed is not None:
            random = np.random.RandomState(derive_seed(self._seed, self.lap, self._place.window) % 2**32)
            self._window = [self._window[index] for index in random.permutation(len(self._window))]

    def _tokenize(self, count: int) -> None:
        place = self._place
        self._encoder.report = Report() if self.lap else copy.deepcopy(place.report)
        self._ready, place.rows = self._encoder.samples(self._window[place.row : place.row + count]), count
        if not self.lap:
            self._report = self._encoder.report
            if self._report.rows >= _ROWS_THAT_SHOW_LOSSES:
                self._report.refuse_if_too_few(self._name, self._most_lost)
