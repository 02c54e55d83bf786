"""Opens the source of a dataset's rows: files, folders, globs, Hub datasets, or a user's function."""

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
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from torchtune_neuron.config.component import Component
from torchtune_neuron.config.method_configs import NO_DATASET
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers.arrow_source import ArrowSource, without_nulls
from torchtune_neuron.data.readers.class_names import class_columns_of_parquet, with_class_names
from torchtune_neuron.data.readers.csv_header import HeaderTest
from torchtune_neuron.data.readers.csv_rows import csv_rows
from torchtune_neuron.data.readers.folders import FORMATS, OFFICE_LOCK, files_of_split, format_of, has_only_images
from torchtune_neuron.data.readers.image_files import as_image_part
from torchtune_neuron.data.readers.json_rows import json_rows
from torchtune_neuron.data.readers.label_folders import LabelFolders
from torchtune_neuron.data.readers.rows import NAME_THE_ENCODING, FileOptions, Row, Skip, open_text
from torchtune_neuron.data.readers.splits import (
    FOR_SCORING,
    FOR_VALIDATION,
    HeldOut,
    row_bounds,
    row_number,
    rows_within,
    sliced_split,
)
from torchtune_neuron.data.readers.text_rows import text_rows
from torchtune_neuron.tokenizers import Tokenizer
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import cache_dir

_BLANK_ROWS = 4096  # an epoch of a run whose environment makes up every task
_FINGERPRINT_BYTES = 1 << 24  # how many bytes of a streamed file are hashed
_BATCH_BYTES = 1 << 23  # of Parquet rows in memory at once, which are large if they have images
_SAMPLED_BYTES = 1 << 24  # how many bytes are read to estimate a stream's number of rows


def open_source(
    section: DatasetSection, tokenizer: Tokenizer, *, held_out: bool = False, to_score: bool = False
) -> "FileSource | LabelFolders | ArrowSource | CodeSource":
    """Opens a section's source. The result's `fingerprint` changes only with its content.

    Unless the section names a split, `held_out` reads the validation split and `to_score` reads the test split. If that
    split is missing, the other one is used.
    """
    source = _opened(section, tokenizer, FOR_SCORING if to_score else FOR_VALIDATION if held_out else None)
    formats = {format_of(file) for file in source.files}
    if section.sheet is not None and "xlsx" not in formats:
        raise UserError(f"dataset.sheet is for an Excel workbook, but {section.source} is not one. Remove the option.")
    if section.encoding and not formats & {"csv", "json", "text"}:
        raise UserError(f"dataset.encoding is for text files, but {section.source} is not one. Remove the option.")
    return source


def _opened(
    section: DatasetSection, tokenizer: Tokenizer, held_out: HeldOut | None
) -> "FileSource | LabelFolders | ArrowSource | CodeSource":
    if isinstance(section.source, Component):
        if section.streaming:
            raise UserError("dataset.streaming is for files and Hub datasets, not for a _component_.")
        return CodeSource(section.source.path, section.source(tokenizer))
    if section.source == NO_DATASET:
        return CodeSource("The environment", [{"prompt": [{"role": "user", "content": ""}]}] * _BLANK_ROWS)
    path = Path(section.source).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return ArrowSource(section, path, held_out)
    if path.exists() or glob.has_magic(section.source):
        if section.name or section.revision or section.load_options:
            raise UserError(f"{path} is local. Remove name, revision and load_options, which are for Hub datasets.")
        return (LabelFolders if path.is_dir() and has_only_images(path) else FileSource)(section, path, held_out)
    if format_of(path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", section.source):
        raise UserError(f"There is no file or folder {section.source} (looked for {path.absolute()}).")
    return ArrowSource(section, None, held_out)


class FileSource:
    revision = None

    def __init__(self, section: DatasetSection, path: Path, held_out: HeldOut | None = None) -> None:
        split, *self._bounds = sliced_split(section)
        self._is_streamed = section.streaming
        self._options = FileOptions(
            encoding=_codec(section.encoding),
            sheet=None if section.sheet is None else str(section.sheet),
            quoting=section.quoting,
            hidden_rows=section.hidden_rows,
            names_columns=bool(section.format or any(section.columns.values())),
            is_document=section.columns.get("text") == "text",
            is_streamed=section.streaming,
        )
        if path.is_dir():
            self.files = files_of_split(path, split, held_out)
        else:
            found = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
            self.files = [file for file in found if file.is_file() and not file.name.startswith(OFFICE_LOCK)]
            if split not in ("", "train"):
                raise UserError(f"{path} has no split '{split}': a file is one split. Slice it, as in train[90%:].")
        if not self.files:
            raise UserError(f"No data files are at {section.source}. Data files end in {', '.join(FORMATS)}.")
        for file in self.files:
            if not format_of(file):
                raise UserError(f"Cannot detect the format of {file}. Save it as one of {', '.join(FORMATS)}.")

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in self.files:
            try:
                with path.open("rb") as file:
                    content = io.BytesIO(file.read(_FINGERPRINT_BYTES)) if self._is_streamed else file
                    digest.update(f"{path.stat().st_size}:".encode())
                    digest.update(hashlib.file_digest(content, "sha256").digest())
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        return digest.hexdigest()

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        if not any(self._bounds):
            return enumerate(self._all_rows(is_header, skip))
        if self._is_streamed:
            return islice(enumerate(self._all_rows(is_header, skip)), *row_bounds(self._bounds))
        total = sum(1 for _ in self._all_rows(is_header, lambda reason, place: None))
        bounds = [row_number(bound, total) if bound else None for bound in self._bounds]
        return islice(enumerate(self._all_rows(is_header, skip)), *slice(*bounds).indices(total))

    def estimated_rows(self, is_header: HeaderTest) -> float:
        """Counts the rows of Parquet files and workbooks, and extrapolates for text files from their first bytes."""
        in_tables = in_sample = sampled = unread = 0
        for path in self.files:
            if format_of(path) == "parquet":
                import pyarrow.parquet

                in_tables += pyarrow.parquet.read_metadata(path).num_rows
            elif format_of(path) == "xlsx":
                in_tables += self._readable_rows(path, is_header)
            elif sampled < _SAMPLED_BYTES / 4:
                with tempfile.TemporaryDirectory() as folder, path.open("rb") as file, self._with_user_errors(path):
                    is_gzipped = path.suffix.lower() == ".gz"
                    start = Path(folder, path.stem if is_gzipped else path.name)
                    start.write_bytes((gzip.open(file) if is_gzipped else file).read(_SAMPLED_BYTES))  # noqa: SIM115
                    in_sample, size = in_sample + max(1, self._readable_rows(start, is_header)), file.tell()
                sampled, unread = sampled + size, unread + path.stat().st_size - size
            else:
                unread += path.stat().st_size
        return rows_within(in_tables + in_sample * (1 + unread / max(1, sampled)), self._bounds)

    def _readable_rows(self, path: Path, is_header: HeaderTest) -> int:
        count = 0
        with suppress(UserError, UnicodeError):  # the sample may end in the middle of a row
            for _ in self._file_rows(path, is_header, lambda reason, place: None):
                count += 1
        return count

    def shuffle_parts(self, seed: int) -> None:
        """Shuffles the order of the files, unless the split has a slice, which depends on that order."""
        if not any(self._bounds):
            self.files = random.Random(seed).sample(sorted(self.files), len(self.files))

    def _all_rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[Row]:
        for path in self.files:
            folder = Path() if path.parent == in_memory_rows_folder() else path.parent
            with self._with_user_errors(path):
                yield from (Row(place, values, folder) for place, values, _ in self._file_rows(path, is_header, skip))

    @contextmanager
    def _with_user_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise UserError(
                f"{path} cannot be decoded with dataset.encoding={self._options.encoding}: {error}."
            ) from None
        except PermissionError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is not a valid gzip file: {error}.") from None

    def _file_rows(self, path: Path, is_header: HeaderTest, skip: Skip) -> Iterator[Row]:
        kind, encoding = format_of(path), self._options.encoding
        if kind == "parquet":
            return _parquet_rows(path)
        if kind == "xlsx":
            from torchtune_neuron.data.readers.xlsx_rows import xlsx_rows

            return xlsx_rows(path, is_header, skip, self._options)
        with open_text(path, encoding) as file:
            if "\0" in (start := file.read(200)):
                raise UserError(f"{path} contains NUL characters, so it may be UTF-16 or binary. {NAME_THE_ENCODING}.")
        if encoding and start.encode(encoding, "replace").startswith(codecs.BOM_UTF8):
            raise UserError(f"{path} starts with a UTF-8 byte-order mark. Remove dataset.encoding.")
        if kind == "csv":
            return csv_rows(path, is_header, skip, self._options)
        return json_rows(path, encoding) if kind == "json" else text_rows(path, is_header, skip, self._options)


class CodeSource:
    """Rows that code makes, such as a `_component_`. The code always runs, since its rows may have changed."""

    revision, files = None, ()

    def __init__(self, name: str, rows: Iterable[object]) -> None:
        self._name = name
        self._spool = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        digest = hashlib.sha256()
        for row in rows:
            line = json.dumps(row, default=_as_json_value)
            digest.update(line.encode())
            self._spool.write(line + "\n")
        self._digest = digest.hexdigest()

    def fingerprint(self) -> str:
        return self._digest

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        self._spool.seek(0)
        return (
            (number, Row(f"{self._name}, row {number}", json.loads(line), Path()))
            for number, line in enumerate(self._spool)
        )


def in_memory_rows_folder() -> Path:
    """Returns where the rows that a Python program passes in are written."""
    return cache_dir() / "rows"


def _as_json_value(value: Any) -> Any:
    return as_image_part(value) or (value.tolist() if hasattr(value, "tolist") else str(value))


def _codec(name: str | None) -> str | None:
    """Returns Python's name for an encoding, or None for UTF-8."""
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"dataset.encoding: there is no encoding '{name}'. Examples: cp1252, utf-16, gbk.") from None
    return None if (known := codecs.lookup(name or "utf-8").name).startswith("utf-8") else known


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            batches = file.iter_batches(batch_size=min(_BATCH_BYTES // (row_bytes + 1) + 1, 256))
            classes = class_columns_of_parquet(file.schema_arrow)
            rows = (with_class_names(row, classes) for batch in batches for row in batch.to_pylist())
            yield from (Row(f"{path}, row {number}", without_nulls(row)) for number, row in enumerate(rows))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} is not a valid Parquet file: {error}") from None
