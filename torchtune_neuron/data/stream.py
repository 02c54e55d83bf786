"""Reads one source's samples, tokenizing them on demand, from a position that a checkpoint can store."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal

import numpy as np

from torchtune_neuron.data.encoding.encoder import Encoder
from torchtune_neuron.data.encoding.report import Report
from torchtune_neuron.data.image_groups import regrouped
from torchtune_neuron.data.readers.arrow_source import ArrowSource
from torchtune_neuron.data.readers.rows import BadRow, Row, first_rows
from torchtune_neuron.data.shapes.examples import chats_of
from torchtune_neuron.data.shapes.marks import LeftOut, Refused
from torchtune_neuron.data.sorted_streams import MAX_BYTES, Labels, RowsOnDisk
from torchtune_neuron.data.validation import Overlap
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed

# Rows are shuffled within a window, before they are tokenized. Stored positions depend on these numbers.
_WINDOW_ROWS, _WINDOW_CHARACTERS = 10_000, 1 << 25
_ROWS_BEFORE_CHECKING_LOST_SHARE = 1000

# How a run shuffles throughout. "windows" shuffles the files and then each window; "whole" shuffles all rows at once.
# A stored position without an order is read as "windows", with a Hub dataset's files shuffled by `datasets`.
Order = Literal["undecided", "windows", "whole"] | None


@dataclass
class Place:
    """A read position. Its fields are stored in checkpoints. A lap is one reading of the source from start to end."""

    lap: int = 0  # how many times the source has been read to its end
    window: int = 0  # the number of rows before the current window
    row: int = 0  # an index into the shuffled window
    rows: int = 0  # how many rows from `row` on are tokenized and in use
    used: int = 0  # how many samples of those rows are consumed
    report: Report = field(default_factory=Report)  # covers the first lap, up to `row`
    order: Order = None
    held_out: int = 0  # samples that the first lap skipped because they overlap the validation data
    has_given: bool = False  # whether any sample has been consumed


class Stream:
    def __init__(
        self,
        name: str,
        source: Any,
        encoder: Encoder,
        seed: int | None,
        max_lost_share: float,
        overlap: Overlap | None,
        *,
        has_images: bool = False,
    ) -> None:
        """Without a seed, rows keep their order. Samples that `overlap` includes are skipped."""
        self._overlap, self._has_images = overlap, has_images
        self._name, self._source, self._encoder, self._seed, self._max_lost_share = (
            name,
            source,
            encoder,
            seed,
            max_lost_share,
        )
        self.seek(None)

    @property
    def lap(self) -> int:
        return self._place.lap

    def place(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self._place) | {"report": vars(self._place.report)})

    def seek(self, stored: dict[str, Any] | None) -> None:
        """Moves to a stored position, or to the start. Earlier rows are read again, but not tokenized."""
        stored = copy.deepcopy(stored or {"order": "undecided"})
        stored["report"] = Report(**stored.get("report", {}))
        self._place = Place(**stored)
        self._rows: Iterator[tuple[int, Row]] | None = None
        self._window: list[tuple[int, Row]] = []
        self._tokenized_rows: dict[int, Row] = {}  # by row number
        self._ready: list[Sample] = []
        self._report = self._place.report  # also covers the rows that are in use

    def peek(self, wanted: int = 1) -> Sample | None:
        """Returns the next sample without consuming it, or None at the end of a lap.

        Up to `wanted` rows are tokenized at once.
        """
        while (sample := self._next(wanted)) and self._is_held_out(sample):
            self._place.used += 1
            if not self.lap:
                self._place.held_out += 1
        return sample

    def _is_held_out(self, sample: Sample) -> bool:
        # A checkpoint without an `order` counted validation samples when it numbered its samples, so they must stay.
        if not self._overlap or self._place.order is None:
            return False
        example = self._encoder.shapes.load(self._tokenized_rows[sample.index])[0]
        return self._overlap.includes(sample, self._encoder.answer_digests(example, sample.sequences[0].rejected))

    def _next(self, wanted: int) -> Sample | None:
        place = self._place
        if self._rows is None:
            self._open()
        while place.used == len(self._ready):
            place.row += place.rows
            place.rows = place.used = 0
            place.report, self._ready = self._report, []
            if place.row == len(self._window):
                place.window, place.row = place.window + len(self._window), 0
                self._read_window(reports_skips=True)
                if not self._window:
                    return None
            self._tokenize(min(wanted, len(self._window) - place.row))
        return self._ready[place.used]

    def advance(self) -> None:
        self._place.used += 1
        self._place.has_given = True

    def next_lap(self) -> None:
        self._report.refuse_if_too_few(self._name, self._max_lost_share)
        if self._place.held_out and not self._place.has_given:
            raise UserError(f"Every sample of {self._name} is also in dataset_val. Validate on other rows.")
        kept = {name: getattr(self._place, name) for name in ("order", "held_out", "has_given")}
        self.seek(kept | {"lap": self.lap + 1, "report": vars(self._report)})

    def announce(self) -> None:
        self._report.announce(f"{self._name}, as far as it was read")
        if self._place.held_out:
            log.warning(f"{self._name}: {self._place.held_out:,} samples were not trained: they overlap dataset_val.")

    def decide_order(self) -> None:
        """Chooses how a new run shuffles. Refuses a source that is sorted and too large to shuffle as a whole."""
        if self._place.order == "undecided":
            self._place.order = self._order_of_a_new_run

    @cached_property
    def _order_of_a_new_run(self) -> Order:
        if self._seed is None:
            return "windows"
        shapes = self._encoder.shapes
        self._source.shuffle_parts(self._lap_seed(0))
        rows = self._source.rows(shapes.is_header, lambda reason, place: None)
        window = first_rows(rows, _WINDOW_ROWS, _WINDOW_CHARACTERS)
        if next(rows, None) is None:
            return "windows"
        first = Labels((row for _, row in window), shapes)
        if not (first.are_sorted or first.are_alike):
            return "windows"
        if self._on_disk.is_complete:
            log.info(f"{self._name} has long runs of rows with one answer, so it is shuffled as a whole, on disk.")
            return "whole"
        if first.are_sorted or Labels(self._on_disk.spread(), shapes).are_sorted:
            raise self._too_large()
        del self._on_disk
        return "windows"

    @cached_property
    def _on_disk(self) -> RowsOnDisk:
        self._source.shuffle_parts(self._lap_seed(0))
        try:
            return RowsOnDisk(self._source, self._encoder.shapes.is_header)
        except OSError as error:
            raise UserError(
                f"Cannot shuffle {self._name} on disk: {error.strerror}. Set TMPDIR to another folder."
            ) from None

    def _too_large(self) -> UserError:
        return UserError(
            f"{self._name} is sorted by its answers or labels, so each step would see only a few different answers. "
            f"A stream can be shuffled as a whole only up to {MAX_BYTES >> 20} MiB. Shuffle its rows beforehand, or "
            "remove dataset.streaming. To train in this order, set shuffle=false."
        )

    def _lap_seed(self, lap: int) -> int:
        assert self._seed is not None
        return derive_seed(self._seed, lap) % 2**32

    def _shuffled_source(self) -> Any:
        source, order = self._source, self._place.order
        if self._seed is None:
            return source
        if order == "whole" and not (source := self._on_disk).is_complete:
            raise self._too_large()
        if order is None and isinstance(source, ArrowSource):
            source.shuffle_through_datasets(self._lap_seed(self.lap))
        else:
            source.shuffle_parts(self._lap_seed(self.lap))
        return source

    def _open(self) -> None:
        place, self._reports_skips = self._place, False
        self.decide_order()
        rows = self._shuffled_source().rows(self._encoder.shapes.is_header, self._skip)
        self._rows = islice(rows, place.window, None)
        self._read_window(reports_skips=not (place.window or place.row or place.rows))
        place.row = min(place.row, len(self._window))  # the file may have changed; resuming warns of that
        self._tokenize(min(place.rows, len(self._window) - place.row))
        place.used = min(place.used, len(self._ready))

    def _skip(self, reason: str, where: str) -> None:
        if self._reports_skips and not self.lap:
            self._report.skip(reason, where)

    def _read_window(self, *, reports_skips: bool) -> None:
        assert self._rows is not None
        self._reports_skips, self._window = reports_skips, []
        self._window = first_rows(self._rows, _WINDOW_ROWS, _WINDOW_CHARACTERS)
        if self._seed is not None:
            random = np.random.RandomState(derive_seed(self._seed, self.lap, self._place.window) % 2**32)
            self._window = [self._window[index] for index in random.permutation(len(self._window))]
            if self._has_images:
                images = [self._first_image(row) for _, row in self._window]
                self._window = [self._window[index] for index in regrouped(images, random)]

    def _first_image(self, row: Row) -> bytes:
        """Identifies a row's first image by what the row says of it, so that no image has to be opened."""
        try:
            chats = chats_of(self._encoder.shapes.read(row.values)[0])
        except (BadRow, LeftOut, Refused):  # the row is reported when a step reads it
            return b""
        for chat in chats:
            for image in chain(chat.listed_images, *(message.get("images", ()) for message in chat.messages)):
                return hashlib.sha256(repr((row.folder, image)).encode()).digest()
        return b""

    def _tokenize(self, count: int) -> None:
        place = self._place
        self._encoder.report = Report() if self.lap else copy.deepcopy(place.report)
        rows = self._window[place.row : place.row + count]
        self._tokenized_rows, self._ready, place.rows = dict(rows), self._encoder.samples(rows), count
        if not self.lap:
            self._report = self._encoder.report
            if self._report.rows >= _ROWS_BEFORE_CHECKING_LOST_SHARE:
                self._report.refuse_if_too_few(self._name, self._max_lost_share)
