"""Where rows come from: files, folders and globs, or a function of the user's."""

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
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from torchtune_neuron.config.component import Component
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.console import log
from torchtune_neuron.data.arrow_source import ArrowSource, without_nulls
from torchtune_neuron.data.csv_header import HeaderTest
from torchtune_neuron.data.csv_rows import csv_rows
from torchtune_neuron.data.json_rows import json_rows
from torchtune_neuron.data.rows import MAX_ROW_CHARACTERS, NAME_THE_ENCODING, Row, Skip, open_text
from torchtune_neuron.data.splits import rows_within, sliced_split
from torchtune_neuron.errors import UserError
from torchtune_neuron.tokenizers import Tokenizer

_FORMATS = {
    ".jsonl": "json", ".json": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".txt": "text",
    ".text": "text", ".md": "text", ".parquet": "parquet", ".xlsx": "xlsx", ".xlsm": "xlsx",
}  # fmt: skip
# README.md, LICENSE-MIT.txt and readme.zh.md, but not license_questions.txt.
_NOT_DATA = re.compile(r"((README|LICEN[CS]E).*|(?i:readme|licen[cs]e)(\.\w+)?)\.(?i:md|txt|text)|dataset_infos?\.json")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_DOCUMENT_CHARACTERS = 1 << 20
_STREAM_MARK_BYTES = 1 << 24  # of a streamed file, that tell it from another
_SAMPLED_BYTES = 1 << 24  # to estimate the rows of a stream by
_OFFICE_LOCK = "~$"  # starts the name of the file that marks a workbook as open


def open_source(
    section: DatasetSection, tokenizer: Tokenizer, *, held_out: bool = False
) -> "FileSource | ArrowSource | CodeSource":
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
        split, *self._bounds = sliced_split(section)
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

    def estimated_rows(self, is_header: HeaderTest) -> float:
        """Counts the rows of tables. Of text files it counts those in the first bytes, and scales that up."""
        in_tables = in_sample = sampled = unread = 0
        for path in self.files:
            if _format(path) == "parquet":
                import pyarrow.parquet

                in_tables += pyarrow.parquet.read_metadata(path).num_rows
            elif _format(path) == "xlsx":
                in_tables += self._readable_rows(path, is_header)
            elif sampled < _SAMPLED_BYTES / 4:
                with tempfile.TemporaryDirectory() as folder, path.open("rb") as file, self._explaining(path):
                    is_packed = path.suffix.lower() == ".gz"
                    start = Path(folder, path.stem if is_packed else path.name)
                    start.write_bytes((gzip.open(file) if is_packed else file).read(_SAMPLED_BYTES))  # noqa: SIM115
                    in_sample, size = in_sample + max(1, self._readable_rows(start, is_header)), file.tell()
                sampled, unread = sampled + size, unread + path.stat().st_size - size
            else:
                unread += path.stat().st_size
        return rows_within(in_tables + in_sample * (1 + unread / max(1, sampled)), self._bounds)

    def _readable_rows(self, path: Path, is_header: HeaderTest) -> int:
        count = 0
        with suppress(UserError, UnicodeError):  # the file is cut short
            for _ in self._file_rows(path, is_header, lambda reason, place: None):
                count += 1
        return count

    def shuffle_parts(self, seed: int) -> None:
        """Changes the order of the files, unless a slice counts on it."""
        if not any(self._bounds):
            self.files = random.Random(seed).sample(sorted(self.files), len(self.files))

    def _all_rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[Row]:
        for path in self.files:
            with self._explaining(path):
                yield from self._file_rows(path, is_header, skip)

    @contextmanager
    def _explaining(self, path: Path) -> Iterator[None]:
        try:
            yield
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
