"""Where rows come from: files, folders and globs, saved datasets, and the Hub."""

import codecs
import glob
import gzip
import hashlib
import io
import json
import random
import re
import tempfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from torchtune_neuron.config.component import Component
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.console import log
from torchtune_neuron.data.csv_header import HeaderTest
from torchtune_neuron.data.csv_rows import csv_rows
from torchtune_neuron.data.json_rows import json_rows
from torchtune_neuron.data.rows import MAX_ROW_CHARACTERS, NAME_THE_ENCODING, Row, Skip, open_text
from torchtune_neuron.errors import HubError, TuneError, UserError
from torchtune_neuron.hub import hub_remedy
from torchtune_neuron.tokenizers import Tokenizer

_FORMATS = {
    ".jsonl": "json", ".json": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text",
    ".text": "text", ".md": "text", ".parquet": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx",
}  # fmt: skip
# README.md, LICENSE-MIT.txt and readme.zh.md, but not license_questions.txt.
_NOT_DATA = re.compile(r"((README|LICEN[CS]E).*|(?i:readme|licen[cs]e)(\.\w+)?)\.(?i:md|txt|text)|dataset_infos?\.json")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_SLICE = re.compile(r"(\w*)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?")
_DOCUMENT_CHARACTERS = 1 << 20
_STREAM_MARK_BYTES = 1 << 24  # of a streamed file, that tell it from another
_COMPRESSION = 4  # assumed, to guess the rows of a file that is not plain text
_OFFICE_LOCK = "~$"  # starts the name of the file that marks a workbook as open


def open_source(section: DatasetSection, tokenizer: Tokenizer) -> "FileSource | ArrowSource | CodeSource":
    source = _opened(section, tokenizer)
    formats = {_format(file) for file in source.files}
    if section.sheet is not None and "xlsx" not in formats:
        raise UserError(f"dataset.sheet is for an Excel workbook, and {section.source} is none.")
    if section.encoding and not formats & {"csv", "json", "text"}:
        raise UserError(f"dataset.encoding is for text files, and {section.source} is none.")
    return source


def _opened(section: DatasetSection, tokenizer: Tokenizer) -> "FileSource | ArrowSource | CodeSource":
    if isinstance(section.source, Component):
        if section.streaming:
            raise UserError("dataset.streaming is for files and Hub datasets, not for a _component_.")
        return CodeSource(section.source, tokenizer)
    path = Path(section.source).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return ArrowSource(section, path)
    if path.exists() or glob.has_magic(section.source):
        if section.name or section.revision or section.load_options:
            raise UserError(f"{path} is on this machine, and name, revision and load_options are for Hub datasets.")
        return FileSource(section, path)
    if _format(path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", section.source):
        raise UserError(f"There is no file or folder {section.source} (looked for {path.absolute()}).")
    return ArrowSource(section, None)


class FileSource:
    revision = None

    def __init__(self, section: DatasetSection, path: Path) -> None:
        split, *self._bounds = _sliced(section)
        self._is_streamed = section.streaming
        self._sheet, self._encoding = None if section.sheet is None else str(section.sheet), _codec(section.encoding)
        if path.is_dir():
            self.files = _files_of_split(path, split or "train")
        else:
            found = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
            self.files = [file for file in found if file.is_file() and not file.name.startswith(_OFFICE_LOCK)]
            if split not in ("", "train"):
                raise UserError(f"{path} has no split '{split}': a file is one split. Slice it, as in train[90%:].")
        if not self.files:
            raise UserError(f"No data files are at {section.source}. Data files end in {', '.join(_FORMATS)}.")
        for file in self.files:
            if not _format(file):
                raise UserError(f"Cannot tell the format of {file}. Save it as one of {', '.join(_FORMATS)}.")

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in self.files:
            try:
                with path.open("rb") as file:
                    content = io.BytesIO(file.read(_STREAM_MARK_BYTES)) if self._is_streamed else file
                    digest.update(f"{path}:{path.stat().st_size}:".encode())
                    digest.update(hashlib.file_digest(content, "sha256").digest())
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        return digest.hexdigest()

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        if not any(self._bounds):
            return enumerate(self._all_rows(is_header, skip))
        if self._is_streamed:
            return islice(enumerate(self._all_rows(is_header, skip)), *(each and int(each) for each in self._bounds))
        total = sum(1 for _ in self._all_rows(is_header, lambda reason, place: None))
        bounds = [
            bound and (round(total * int(bound[:-1]) / 100) if bound.endswith("%") else int(bound))
            for bound in self._bounds
        ]
        return islice(enumerate(self._all_rows(is_header, skip)), *slice(*bounds).indices(total))

    def estimated_rows(self, row_characters: float) -> float:
        def rows(path: Path) -> float:
            if _format(path) == "parquet":
                import pyarrow.parquet

                return pyarrow.parquet.read_metadata(path).num_rows
            is_packed = path.suffix.lower() == ".gz" or _format(path) == "xlsx"
            return path.stat().st_size * (_COMPRESSION if is_packed else 1) / row_characters

        return _within(sum(map(rows, self.files)), self._bounds)

    def shuffle_parts(self, seed: int) -> None:
        """Changes the order of the files, unless a slice counts on it."""
        if not any(self._bounds):
            self.files = random.Random(seed).sample(sorted(self.files), len(self.files))

    def _all_rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[Row]:
        for path in self.files:
            try:
                yield from self._file_rows(path, is_header, skip)
            except UnicodeError as error:
                raise UserError(f"{path} is not in dataset.encoding={self._encoding}: {error}.") from None
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UserError(f"{path} is not a whole gzip file: {error}.") from None

    def _file_rows(self, path: Path, is_header: HeaderTest, skip: Skip) -> Iterator[Row]:
        kind, encoding = _format(path), self._encoding
        if kind == "parquet":
            return _parquet_rows(path)
        if kind == "xlsx":
            from torchtune_neuron.data.xlsx_rows import xlsx_rows

            return xlsx_rows(path, is_header, skip, self._sheet)
        with open_text(path, encoding) as file:
            if "\0" in (start := file.read(200)):
                raise UserError(f"{path} is not {encoding or 'UTF-8'} text; it may be UTF-16. {NAME_THE_ENCODING}.")
        if encoding and start.encode(encoding, "replace").startswith(codecs.BOM_UTF8):
            raise UserError(f"{path} is marked as UTF-8. Remove dataset.encoding.")
        if kind == "csv":
            return csv_rows(path, is_header, skip, encoding)
        return json_rows(path, encoding) if kind == "json" else _text_rows(path, encoding)


class ArrowSource:
    """A Hub dataset, or a folder written by `save_to_disk`."""

    files = ()

    def __init__(self, section: DatasetSection, folder: Path | None) -> None:
        import datasets

        self._name, self.revision = str(section.source), section.revision
        split, self._bounds = section.split or "train", []
        self._is_streamed = section.streaming and not folder  # a saved one is memory-mapped as it is
        if self._is_streamed:
            split, *self._bounds = _sliced(section)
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

    def estimated_rows(self, row_characters: float) -> float | None:
        if not self._is_streamed:
            return len(self._table)
        known = (self._table.info.splits or {}).get(self._split)
        return _within(known.num_examples, self._bounds) if known and known.num_examples else None

    def shuffle_parts(self, seed: int) -> None:
        if self._is_streamed and not any(self._bounds):
            self._ordered = self._table.shuffle(seed, buffer_size=1)


class CodeSource:
    """A `_component_` that takes the tokenizer and returns rows. Only running it tells whether they changed."""

    revision, files = None, ()

    def __init__(self, builder: Component, tokenizer: Tokenizer) -> None:
        self._name = builder.path
        self._spool = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        digest = hashlib.sha256()
        for row in builder(tokenizer):
            line = json.dumps(row, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
            digest.update(line.encode())
            self._spool.write(line + "\n")
        self._digest = digest.hexdigest()

    def fingerprint(self) -> str:
        return f"{self._name}:{self._digest}"

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        self._spool.seek(0)
        return (
            (number, Row(f"{self._name}, row {number}", json.loads(line))) for number, line in enumerate(self._spool)
        )


def _sliced(section: DatasetSection) -> tuple[Any, ...]:
    """A split's name, and the two bounds of its slice as they are written."""
    if not (sliced := _SLICE.fullmatch((section.split or "").replace(" ", ""))):
        raise UserError(f"Cannot read split '{section.split}'. Write it like train, train[:1000] or train[90%:].")
    if section.streaming and not all(each.isdecimal() for each in filter(None, sliced.groups()[1:])):
        raise UserError(f"A stream's length is unknown, so '{section.split}' must count rows from the start.")
    return sliced.groups()


def _within(rows: float, bounds: list[str | None]) -> float:
    start, stop = bounds or (None, None)
    return max(1, min(rows, int(stop) if stop else rows) - int(start or 0))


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


def _format(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """Every data file, except those named after another split: test.jsonl is not for training."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(part.startswith((".", _OFFICE_LOCK)) for part in file.relative_to(folder).parts)
    ]
    data = [file for file in files if _format(file) and not _NOT_DATA.fullmatch(file.name)]
    # Beside other data, a workbook is most often what that was exported from.
    data = [file for file in data if _format(file) != "xlsx"] or data
    if others := sorted({file.name for file in set(files).difference(data)}):
        log.info(f"{folder}: these are not taken for data: {', '.join(others[:8])}{', ...' * (len(others) > 8)}")
    named = {file: _SPLIT_NAME.findall(str(file.relative_to(folder)).lower()) for file in data}
    chosen = [file for file, names in named.items() if split in names or (split == "train" and not names)]
    if others := [file.name for file in named if file not in chosen]:
        log.info(f"{folder}: {len(others)} files are not of split '{split}' and are left out: {', '.join(others[:5])}")
    return chosen


def _codec(name: str | None) -> str | None:
    """Python's name for an encoding; None for UTF-8."""
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"dataset.encoding: there is no encoding '{name}'. Examples: cp1252, utf-16, gbk.") from None
    return None if (known := codecs.lookup(name or "utf-8").name).startswith("utf-8") else known


def _text_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    """Yields a file as one document, cut at the end of a line every million characters."""
    with open_text(path, encoding) as file:
        line = 1
        while text := file.read(_DOCUMENT_CHARACTERS) + file.readline(MAX_ROW_CHARACTERS - _DOCUMENT_CHARACTERS):
            yield Row(f"{path}, line {line}", {"text": text})
            line += text.count("\n")


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            yield from (Row(f"{path}, row {number}", without_nulls(row)) for number, row in enumerate(rows))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {error}") from None


def without_nulls(value: Any) -> Any:
    """Removes null fields at any depth.

    Arrow gives every object the keys of all the others, as nulls, and they would reach the prompt.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
