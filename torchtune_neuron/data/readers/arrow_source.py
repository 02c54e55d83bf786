"""Reads rows from the Hub or from a saved dataset, through `datasets`."""

import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers.arrow_images import image_columns, with_encoded_images, with_hub_files_read
from torchtune_neuron.data.readers.class_names import class_columns, with_class_names
from torchtune_neuron.data.readers.csv_header import HeaderTest
from torchtune_neuron.data.readers.rows import Row, Skip
from torchtune_neuron.data.readers.splits import HeldOut, row_bounds, rows_within, sliced_split
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import DatasetHubError, TuneError, UserError
from torchtune_neuron.utils.hub import hub_remedy

# A shuffled stream alternates between several of its files. Stored positions depend on these numbers.
_OPEN_SHARDS, _ROWS_PER_TURN = 8, 1000
_FINGERPRINT_ROWS = 1024  # how many rows are hashed when a saved dataset is streamed
_IMAGE_ROWS = 16  # the same, for rows with images
_LOCAL_OPTIONS = {"data_dir", "data_files"}


class ArrowSource:
    """A Hub dataset, or a folder written by `save_to_disk`."""

    files = ()

    def __init__(self, section: DatasetSection, folder: Path | None, held_out: HeldOut | None = None) -> None:
        import datasets

        self._name, self.revision = str(section.source), section.revision
        self._section, self._is_saved = section, folder is not None
        # Rows from the Hub may name no local file. Those of a builder such as `imagefolder` are the user's own.
        self._folder = folder or (
            Path() if "/" not in self._name and _LOCAL_OPTIONS & section.load_options.keys() else None
        )
        self._is_streamed = section.streaming and not folder  # a saved dataset is memory-mapped instead
        split, self._bounds = (section.split or "").strip(), []
        if self._is_streamed:
            split, *self._bounds = sliced_split(section)
        is_unnamed = not split or split.startswith("[")
        if is_unnamed and not held_out:
            split, is_unnamed = f"train{split}", False
        try:
            if folder:
                loaded = datasets.load_from_disk(str(folder))
            else:
                self.revision = section.revision or _hub_revision(self._name)
                options = section.load_options | ({"streaming": True} if self._is_streamed else {})
                loaded = datasets.load_dataset(
                    self._name, section.name, split=None if is_unnamed else split, revision=self.revision, **options
                )
            if is_unnamed and held_out and isinstance(loaded, dict):
                split = held_out.choose(self._name, list(map(str, loaded))) + split
                log.info(f"{self._name}: using split '{split}'")
            elif is_unnamed:  # one table, with no splits
                split = f"train{split}"
            if self._is_streamed:
                self._table = loaded[split] if isinstance(loaded, dict) else loaded
            else:
                self._table = _saved_split(loaded, split) if folder or is_unnamed else loaded
            self._table = with_encoded_images(self._table)
            self._split, self._shards = split, [self._table]
        except OSError as error:
            raise (UserError if folder else DatasetHubError)(
                f"dataset: {error if folder else hub_remedy(self._name, error, 'dataset', self.revision)}"
            ) from None
        except (ValueError, KeyError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise UserError(f"Cannot load the dataset {section.source}, split {split}: {error}") from None

    def fingerprint(self) -> str:
        is_pinned = not self._is_saved and re.fullmatch("[0-9a-f]{40}", self.revision or "")
        if self._is_streamed or (is_pinned and not self._section.load_options):  # the commit identifies the content
            options = {name: value for name, value in self._section.load_options.items() if name != "token"}
            named = (self._name, self.revision, self._section.name, self._split, sorted(options.items()))
            return hashlib.sha256(repr(named).encode()).hexdigest()
        return self._digest_of_rows

    @cached_property
    def _digest_of_rows(self) -> str:
        digest = hashlib.sha256(f"{len(self._table)}:".encode())
        if classes := class_columns(self._table.features):
            digest.update(repr(classes).encode())
        for batch in self._table.with_format("arrow").iter(
            _IMAGE_ROWS if image_columns(self._table) else _FINGERPRINT_ROWS
        ):
            digest.update(repr(batch.to_pydict()).encode())
            if self._section.streaming:
                break
        return digest.hexdigest()

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        rows = enumerate(_in_turns(shard.with_format(None) for shard in self._shards))
        columns, classes = image_columns(self._table), class_columns(self._table.features)
        try:
            for number, row in islice(rows, *row_bounds(self._bounds)):
                if columns and self._folder is None:
                    row |= {name: with_hub_files_read(row[name]) for name in columns}
                values = without_nulls(with_class_names(row, classes))
                yield number, Row(f"{self._name}, row {number}", values, self._folder)
        except Exception as error:  # the error's text is not shown, since it may quote an access token
            raise TuneError(
                f"Reading {self._name} failed ({type(error).__name__}). Resume the run to continue."
            ) from None

    def estimated_rows(self, is_header: HeaderTest) -> float | None:
        if not self._is_streamed:
            return len(self._table)
        known = (self._table.info.splits or {}).get(self._split)
        return rows_within(known.num_examples, self._bounds) if known and known.num_examples else None

    def shuffle_parts(self, seed: int) -> None:
        """Shuffles the order of the files, unless the split has a slice, which depends on that order."""
        if self._is_streamed and not any(self._bounds):
            count = self._table.num_shards
            self._shards = [
                self._table.shard(count, int(index)) for index in np.random.RandomState(seed).permutation(count)
            ]

    def shuffle_through_datasets(self, seed: int) -> None:
        """Shuffles the files with `datasets`, as is needed to resume from a position that has no `order`."""
        if self._is_streamed and not any(self._bounds):
            self._shards = [self._table.shuffle(seed, buffer_size=1)]


def _in_turns(shards: Iterator[Iterable[Any]]) -> Iterator[Any]:
    """Yields the rows of several shards, alternating between them in blocks."""
    opened = deque(map(iter, islice(shards, _OPEN_SHARDS)))
    while opened:
        shard, taken = opened.popleft(), 0
        for row in islice(shard, _ROWS_PER_TURN):
            taken += 1
            yield row
        opened.extend([shard] if taken == _ROWS_PER_TURN else map(iter, islice(shards, 1)))


def _hub_revision(name: str) -> str | None:
    import huggingface_hub

    try:
        return huggingface_hub.dataset_info(name).sha
    except Exception:  # offline, `datasets` may have a cached copy; if not, it raises a better error
        return None


def _saved_split(saved: Any, split: str) -> Any:
    import datasets

    tables = saved if isinstance(saved, dict) else {"train": saved}
    ranges = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(table) for name, table in tables.items()})
    return datasets.concatenate_datasets([tables[part.splitname].select(range(part.from_, part.to)) for part in ranges])


def without_nulls(value: Any) -> Any:
    """Removes null fields at any depth.

    Arrow gives every object in a column the keys of all the others, as nulls, which would otherwise reach the prompt.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
