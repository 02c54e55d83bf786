"""Rows from the Hub or from a saved dataset, through `datasets`."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.csv_header import HeaderTest
from torchtune_neuron.data.rows import Row, Skip
from torchtune_neuron.data.splits import rows_within, sliced_split
from torchtune_neuron.errors import HubError, TuneError, UserError
from torchtune_neuron.hub import hub_remedy


class ArrowSource:
    """A Hub dataset, or a folder written by `save_to_disk`."""

    files = ()

    def __init__(self, section: DatasetSection, folder: Path | None) -> None:
        import datasets

        self._name, self.revision = str(section.source), section.revision
        split, self._bounds = section.split or "train", []
        self._is_streamed = section.streaming and not folder  # a saved one is memory-mapped as it is
        if self._is_streamed:
            split, *self._bounds = sliced_split(section)
            split = split or "train"
        self._split, self._options = split, (section.name, section.load_options)
        try:
            if folder:
                self._table = _saved_split(datasets.load_from_disk(str(folder)), split)
            else:
                self.revision = section.revision or _hub_revision(self._name)
                options = section.load_options | ({"streaming": True} if self._is_streamed else {})
                self._table = datasets.load_dataset(
                    self._name, section.name, split=split, revision=self.revision, **options
                )
            self._ordered = self._table
        except OSError as error:
            raise (UserError if folder else HubError)(
                f"dataset: {error if folder else hub_remedy(self._name, error, 'dataset', self.revision)}"
            ) from None
        except (ValueError, KeyError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise UserError(f"Cannot load the dataset {section.source}, split {split}: {error}") from None

    def fingerprint(self) -> str:
        if self._is_streamed:
            return f"{self._name}:{self.revision}:{self._options}"
        files = [Path(entry["filename"]).stat() for entry in self._table.cache_files]
        return f"{self._name}:{self._table._fingerprint}:{[(file.st_size, file.st_mtime_ns) for file in files]}"

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        rows = enumerate(self._ordered.with_format(None))
        try:
            for number, row in islice(rows, *(each and int(each) for each in self._bounds or [None])):
                yield number, Row(f"{self._name}, row {number}", without_nulls(row))
        except Exception as error:  # of its reader or its HTTP client, whose text may quote a token
            raise TuneError(f"Reading {self._name} failed ({type(error).__name__}). Resume to go on.") from None

    def estimated_rows(self, is_header: HeaderTest) -> float | None:
        if not self._is_streamed:
            return len(self._table)
        known = (self._table.info.splits or {}).get(self._split)
        return rows_within(known.num_examples, self._bounds) if known and known.num_examples else None

    def shuffle_parts(self, seed: int) -> None:
        if self._is_streamed and not any(self._bounds):
            self._ordered = self._table.shuffle(seed, buffer_size=1)


def _hub_revision(name: str) -> str | None:
    import huggingface_hub

    try:
        return huggingface_hub.dataset_info(name).sha
    except Exception:  # offline, `datasets` may still have it; if not, its error is the one to show
        return None


def _saved_split(saved: Any, split: str) -> Any:
    import datasets

    tables = saved if isinstance(saved, dict) else {"train": saved}
    ranges = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(each) for name, each in tables.items()})
    return datasets.concatenate_datasets([tables[each.splitname].select(range(each.from_, each.to)) for each in ranges])


def without_nulls(value: Any) -> Any:
    """Removes null fields at any depth.

    Arrow gives every object the keys of all the others, as nulls, and they would reach the prompt.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
