"""Rows that a Python program passes in: a list of dicts, a `datasets.Dataset` or a pandas DataFrame."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchtune_neuron.config.component import COMPONENT_KEY
from torchtune_neuron.config.row_kinds import ROW_KINDS
from torchtune_neuron.config.schema import Config, DatasetSection
from torchtune_neuron.config.typed import field_types, structure
from torchtune_neuron.data.options import encoder_for, max_lost_share_of, unknown_token
from torchtune_neuron.data.readers.arrow_images import with_encoded_images
from torchtune_neuron.data.readers.arrow_source import without_nulls
from torchtune_neuron.data.readers.class_names import class_columns, with_class_names
from torchtune_neuron.data.readers.image_files import as_image_part
from torchtune_neuron.data.readers.rows import Row
from torchtune_neuron.data.readers.sources import in_memory_rows_folder
from torchtune_neuron.data.token_cache import cache_not_writable
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.errors import UserError, suggest
from torchtune_neuron.utils.files import make_private

_ROW_OPTIONS = (
    "columns",
    "format",
    "system_prompt",
    "prompt_style",
    "train_on",
    "on_bad_row",
    "max_lost_share",
    "image_folder",
)


def with_rows_in_files(value: Any, key: str) -> Any:
    """Returns the value of `dataset` or `dataset_val` with any in-memory rows replaced by a file in the cache.

    Every rank can then read the rows, and the run's config.yaml reproduces the run. Equal rows give the same file.
    """
    if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable):
        return value
    if isinstance(value, Mapping) and _is_section(value):
        return {**value, "source": with_rows_in_files(value["source"], key)}
    if isinstance(value, Mapping):
        if all(hasattr(split, "features") for split in value.values()) and value:
            raise UserError(f"{key} has several splits. Choose one, as in rows['{next(iter(value))}'].")
        return value
    if isinstance(value, list | tuple) and not any(map(_is_row, value)):
        return [with_rows_in_files(entry, key) for entry in value]
    return str(_write_to_cache(_plain_rows(value), key))


def tokenize_rows(
    rows: Iterable[Any], chat_format: ChatFormat, config: Config, vocab_size: int, options: dict[str, Any]
) -> list[Sample]:
    """Turns rows into samples without using the cache. Dropped and changed rows are reported as for a dataset."""
    if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
        raise UserError(f"rows must be a list of dicts, a Dataset or a DataFrame, not {type(rows).__name__}.")
    if unused := sorted(options.keys() - _ROW_OPTIONS):
        raise UserError(f"tokenize has no option '{unused[0]}'. {suggest(unused[0], _ROW_OPTIONS)}")
    section = structure({"source": "rows", **options}, DatasetSection, "dataset")
    encoder = encoder_for(section, "dataset", config, chat_format, config.max_seq_len or 1, ROW_KINDS["chats or pairs"])
    samples = encoder.samples(numbered_rows(rows))
    encoder.report.refuse_if_too_few("The input", max_lost_share_of(section, config))
    encoder.report.announce("The input")
    if (
        largest := max(int(sequence.tokens.max()) for sample in samples for sequence in sample.sequences)
    ) >= vocab_size:
        raise unknown_token(chat_format.tokenizer.decode([largest]))
    return samples


def numbered_rows(rows: Iterable[Any]) -> Iterator[tuple[int, Row]]:
    """Yields the rows as a file of them would give them. Their paths are relative to the current folder."""
    for number, values in enumerate(_plain_rows(rows)):
        place = f"row {number}"
        yield number, Row(place, json.loads(_as_json_line(values, place)), Path())


def _plain_rows(rows: Iterable[Any]) -> Iterator[Any]:
    if hasattr(rows, "itertuples"):  # pandas, which need not be installed
        names = list(map(str, rows.columns))  # type: ignore[attr-defined]
        if len(set(names)) < len(names):
            raise UserError(f"Two columns of the DataFrame have the same name: {names}. Rename one.")
        return (dict(zip(names, row, strict=True)) for row in rows.itertuples(index=False, name=None))
    if hasattr(rows, "with_format"):
        classes = class_columns(getattr(rows, "features", None))
        return (without_nulls(with_class_names(row, classes)) for row in with_encoded_images(rows).with_format(None))
    return iter(rows)


def _as_json_line(row: Any, place: str) -> str:
    try:
        return json.dumps(row, default=_plain_value) + "\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{place}: {str(error).rstrip('.')}.") from None


def _is_section(value: Any) -> bool:
    return isinstance(value, Mapping) and "source" in value and value.keys() <= field_types(DatasetSection).keys()


def _is_row(value: Any) -> bool:
    """Whether a list's entry is a row, and not a whole dataset. A row may be a bare list of messages."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and bool(value[0].keys() & {"role", "from"})
    return isinstance(value, Mapping) and not _is_section(value) and COMPONENT_KEY not in value


def _plain_value(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' other empty cells
        return float("nan")
    if isinstance(value, Mapping):
        return dict(value)
    if image := as_image_part(value):
        return image
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes | set) or type(value).__str__ is object.__str__:
        raise TypeError(
            f"a value of type {type(value).__name__} is neither text, a number, a list, a dict nor an image"
        )
    return str(value)  # such as a date


def _write_to_cache(rows: Iterable[Any], key: str) -> Path:
    folder, digest = in_memory_rows_folder(), hashlib.sha256()
    try:
        make_private(folder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with (partial := Path(scratch, "rows")).open("wb") as file:
                for number, row in enumerate(rows):
                    file.write(line := _as_json_line(row, f"{key}, row {number}").encode())
                    digest.update(line)
            return partial.replace(folder / f"{key}-{digest.hexdigest()[:16]}.jsonl")
    except OSError as error:
        raise cache_not_writable(folder, error) from None
