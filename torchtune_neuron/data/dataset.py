"""Prepared samples: tokenized once into a cache, mixed, and parted for validation."""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from torchtune_neuron.config.schema import Config, DatasetSection, as_list
from torchtune_neuron.data.encoding.encoder import Encoder, EncodingOptions, Pairs
from torchtune_neuron.data.encoding.method_rows import ENCODERS, with_prompt_targets
from torchtune_neuron.data.encoding.store import Store, StoreWriter, is_whole
from torchtune_neuron.data.readers.rows import Row, first_rows
from torchtune_neuron.data.readers.sources import open_source
from torchtune_neuron.data.shapes.shape_reader import ShapeReader
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.console import log, progress
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import cache_dir, make_private
from torchtune_neuron.utils.seeds import derive_seed

_START_ROWS, _START_CHARACTERS = 1024, 1 << 21


@dataclass
class Part:
    """The samples that one source gives."""

    store: Store
    positions: np.ndarray  # in the store
    weight: float = 1.0  # how often an epoch holds each of them
    files: Sequence[Path] = ()  # that were read
    revision: str | None = None  # of a Hub dataset
    content: str = ""  # the source's fingerprint, which no tokenizer or template changes

    @property
    def size(self) -> float:
        """How many samples an epoch holds of it. For a long stream that is an estimate, or 0 if nothing tells."""
        report = self.store.report
        scale = 1 if report.estimated_rows is None else report.estimated_rows / report.rows
        return self.weight * len(self.positions) * scale


class Dataset:
    def __init__(self, parts: list[Part], kind: Pairs = "kept") -> None:
        self.parts, self._scores_prompts = parts, kind == "with prompts"
        self.has_placeholders = kind in (
            "prompts",
            "questions",
            "scored",
        )  # each sequence's last token only marks a slot
        self.starts = np.cumsum([0, *(len(part.positions) for part in parts)])
        self.tokens, self.trained, self.sequences, self.rows, self.digests = (
            np.concatenate([part.store.samples[name][part.positions] for part in parts])
            for name in ("tokens", "trained", "sequences", "row", "digest")
        )
        self.most_targets = int((self.tokens if self._scores_prompts else self.trained).max(initial=0))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Sample:
        store, position = self._place(index)
        sample = Sample(store.sequences_of(position), int(index), store.extra_of(position).get("values", {}))
        return with_prompt_targets(sample) if self._scores_prompts else sample

    def extra(self, index: int) -> dict[str, Any]:
        """What a method's encoder kept of a sample's row."""
        store, position = self._place(index)
        return store.extra_of(position)

    def samples(self, indices: np.ndarray, first_index: int = 0) -> list[Sample]:
        """The samples at these places, numbered from `first_index`, which tells validation's from training's."""
        return [replace(self[index], index=first_index + int(index)) for index in indices]

    def largest(self, measure: Callable[[Sample], int]) -> int:
        """The largest value of `measure`, which must be below a sample's token count, so that few need reading."""
        largest = 0
        for index in np.argsort(-self.tokens):
            if self.tokens[index] <= largest + 1:
                break
            largest = max(largest, measure(self[index]))
        return max(largest, 1)

    def part_of(self, index: int) -> int:
        return int(np.searchsorted(self.starts, index, side="right")) - 1

    def _place(self, index: int) -> tuple[Store, int]:
        part = self.parts[number := self.part_of(index)]
        return part.store, part.positions[index - self.starts[number]]

    @property
    def largest_token(self) -> int:
        return max(part.store.report.largest_token for part in self.parts)

    @cached_property
    def fingerprint(self) -> str:
        weights = np.array([part.weight for part in self.parts])
        content = b"".join(each.tobytes() for each in (self.digests, self.trained, weights))
        return hashlib.sha256(content).hexdigest()[:16]


@dataclass
class Data:
    train: Dataset
    validation: Dataset | None
    revisions: dict[str, list[str | None]]  # for the sources under each of the config's two keys
    chat_format: ChatFormat  # with what all training chats share as its defaults
    replaces_system_prompt: bool  # all got one system prompt, or none, in place of their own

    def tokens_in_reports(self, field: str) -> list[int]:
        return sorted({token for part in self.train.parts for token in getattr(part.store.report, field)})

    @property
    def has_chats(self) -> bool:
        return any(part.store.report.has_chats for part in self.train.parts)


def prepare_data(
    config: Config, chat_format: ChatFormat, max_seq_len: int, pairs: Pairs, *, to_score: bool = False
) -> Data:
    """Tokenizes the config's datasets, or finds them in the cache. With `to_score`, `dataset` is held-out data too."""

    def part_of(section: DatasetSection, name: str, chat_format: ChatFormat) -> Part:
        return _prepare(section, name, config, chat_format, max_seq_len, pairs, to_score)

    train = [part_of(*each, chat_format) for each in sections_of(config, "dataset")]
    chat_format, replaces = _shared_defaults(chat_format, as_list(config.dataset), train)
    held_out: list[Part] = []
    if not isinstance(config.dataset_val, float):
        for section, name in sections_of(config, "dataset_val"):
            if replaces and section.system_prompt is None:
                section = replace(section, system_prompt=chat_format.system_prompt or "")
            held_out.append(_read_as_training(section, config, partial(part_of, name=name, chat_format=chat_format)))
    revisions = {
        key: [part.revision for part in parts] for key, parts in (("dataset", train), ("dataset_val", held_out))
    }
    if isinstance(config.dataset_val, float):
        train, held_out = _hold_out(train, config.dataset_val, config.seed)
    validation = Dataset(held_out, pairs) if held_out else None
    if validation and not is_streamed(config):
        train = _without(train, validation)
    return Data(Dataset(train, pairs), validation, revisions, chat_format, replaces)


def _shared_defaults(
    chat_format: ChatFormat, sections: list[DatasetSection], parts: list[Part]
) -> tuple[ChatFormat, bool]:
    """Makes what all chats share the default, and says whether that system prompt took the place of their own."""
    chats = [(section, part.store.report) for section, part in zip(sections, parts, strict=True)]
    chats = [(section, report) for section, report in chats if report.has_chats]
    prompts = {
        _format_for(section, chat_format).system_prompt if prompt is None else prompt
        for section, report in chats
        for prompt in report.system_prompts
    }
    variables = {}
    for name in sorted({name for _, report in chats for name in report.variables}):
        first, *others = (value for _, report in chats for value in report.variables.get(name, [None]))
        if first is not None and all(value == first for value in others):
            variables[name] = first
    if len(prompts) == 1:
        replaces = any(report.replaces_system_prompts for _, report in chats)
        return chat_format.with_defaults(prompts.pop(), variables), replaces
    if any(section.system_prompt == "" for section, _ in chats):  # those chats were trained without any
        return chat_format.with_defaults(None, variables), False
    return chat_format.with_defaults(chat_format.system_prompt, variables), False


def _format_for(section: DatasetSection, chat_format: ChatFormat) -> ChatFormat:
    return chat_format.with_defaults(None) if section.system_prompt == "" else chat_format


def shared_row_options(sections: list[DatasetSection]) -> dict[str, Any]:
    """The options that make a chat out of a row, as far as all sections agree on them."""
    values = {name: [getattr(each, name) for each in sections] for name in ("prompt_style", "columns", "format")}
    return {name: first for name, (first, *others) in values.items() if all(each == first for each in others)}


def _read_as_training(section: DatasetSection, config: Config, read: Callable[[DatasetSection], Part]) -> Part:
    """Reads validation rows with the training data's options, unless they have their own, or other columns."""
    shared = shared_row_options(as_list(config.dataset))
    ignored = {name: "" for name, column in shared.get("columns", {}).items() if not column}
    if not section.format and section.prompt_style == "plain":
        section = replace(section, prompt_style=shared.get("prompt_style", "plain"))
    mapped = replace(section, format=shared.get("format"), columns=shared.get("columns", {}) | section.columns)
    section = replace(section, columns=ignored | section.columns)
    if section.format or any(section.columns.values()) or mapped == section:
        return read(section)
    try:
        return read(mapped)
    except UserError as error:
        try:
            return read(section)
        except UserError:
            raise error from None


def is_streamed(config: Config) -> bool:
    """Whether the training data is read as the steps need it. If one source is, all are."""
    return any(each.streaming for each in as_list(config.dataset))


def encoder_for(
    section: DatasetSection, name: str, config: Config, chat_format: ChatFormat, max_seq_len: int, pairs: Pairs
) -> Encoder:
    """`name` is the section's dotted key."""
    skip = (section.on_bad_row or config.on_bad_row) == "skip"
    options = EncodingOptions(max_seq_len, "last" if pairs == "labelled" else section.train_on, skip, pairs)
    shapes = ShapeReader(section, kind=pairs, key=name)
    return ENCODERS.get(pairs, Encoder)(_format_for(section, chat_format), shapes, options)


def most_lost(section: DatasetSection, config: Config) -> float:
    return config.max_lost_share if section.max_lost_share is None else section.max_lost_share


def sections_of(config: Config, key: str) -> list[tuple[DatasetSection, str]]:
    """The datasets under a key, each with its own dotted key."""
    sections = as_list(getattr(config, key))
    if key == "dataset" and is_streamed(config):
        sections = [replace(each, streaming=True) for each in sections]
    is_list = isinstance(getattr(config, key), list)
    return [(each, f"{key}.{index}" if is_list else key) for index, each in enumerate(sections)]


def _prepare(
    section: DatasetSection,
    name: str,
    config: Config,
    chat_format: ChatFormat,
    max_seq_len: int,
    pairs: Pairs,
    to_score: bool,
) -> Part:
    """Tokenizes a source into the cache. Of a stream it takes only the start, to plan by."""
    encoder = encoder_for(section, name, config, chat_format, max_seq_len, pairs)
    shapes, is_held_out = encoder.shapes, to_score or name.startswith("dataset_val")
    source = open_source(section, chat_format.tokenizer, held_out=is_held_out, to_score=to_score)
    content = source.fingerprint()
    reading = replace(
        section, source=str(section.source), weight=1.0, max_lost_share=None, revision=None, on_bad_row=None
    )
    settings = (encoder.options, name, to_score, reading, source.files)
    key = hashlib.sha256(repr((_code_fingerprint(), content, chat_format.fingerprint(), settings)).encode())
    folder = cache_dir() / "data" / key.hexdigest()[:32]
    unfinished = folder.with_suffix(".partial")
    try:
        make_private(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not is_whole(folder):
                shutil.rmtree(folder, ignore_errors=True)
                unfinished.mkdir(exist_ok=True)
                try:
                    rows = source.rows(shapes.is_header, encoder.report.skip)
                    rows = _start_of(rows, source, encoder) if section.streaming else rows
                    bar = progress(rows, desc="Tokenizing", unit=" rows", leave=False, delay=1)
                    with bar, StoreWriter(unfinished) as writer:
                        encoder.write(bar, writer)
                    shapes.require_mapped_columns()
                    if source.fingerprint() != content:
                        raise UserError(f"{section.source} changed while it was being read. Run the command again.")
                    unfinished.rename(folder)
                finally:
                    shutil.rmtree(unfinished, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder.parent}: {error.strerror}. TORCHTUNE_NEURON_CACHE moves it."
        ) from None
    store = Store(folder)
    shown = f"{section.source}{', at its start' * section.streaming}"
    store.report.refuse_if_too_few(shown, most_lost(section, config), held_out=is_held_out)
    store.report.announce(shown)
    return Part(store, np.arange(len(store.samples)), section.weight, source.files, source.revision, content)


def _start_of(rows: Iterator[tuple[int, Row]], source: Any, encoder: Encoder) -> Iterator[tuple[int, Row]]:
    start = first_rows(rows, _START_ROWS, _START_CHARACTERS)
    if next(rows, None):
        estimate = source.estimated_rows(encoder.shapes.is_header)
        encoder.report.estimated_rows = max(estimate, len(start) + 1) if estimate else 0
    return iter(start)


def _code_fingerprint() -> str:
    """Hashes the code that reads and tokenizes.

    A release that reads or tokenizes differently must not be served an earlier one's cache.
    """
    package = Path(__file__).parents[1]
    files = sorted(file for name in ("data", "tokenizers") for file in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _hold_out(parts: list[Part], fraction: float, seed: int) -> tuple[list[Part], list[Part]]:
    """Holds out a fraction of each part's distinct samples."""
    kept, held_out = [], []
    for number, part in enumerate(parts):
        order = np.random.RandomState(derive_seed(seed, "validation", number) % 2**32).permutation(part.positions)
        distinct = order[np.sort(np.unique(part.store.samples["digest"][order], return_index=True)[1])]
        if len(distinct) < 2:
            raise UserError(
                f"dataset_val={fraction} needs at least 2 different samples in each dataset. Remove it, or add rows."
            )
        chosen = np.sort(distinct[: min(max(1, round(fraction * len(distinct))), len(distinct) - 1)])
        held_out.append(replace(part, positions=chosen, weight=1.0))
        kept.append(replace(part, positions=np.setdiff1d(part.positions, chosen)))
    return kept, held_out


def _without(parts: list[Part], validation: Dataset) -> list[Part]:
    """Takes out the training samples that are validation samples too."""
    kept = []
    for part in parts:
        is_held_out = np.isin(part.store.samples["digest"][part.positions], validation.digests)
        kept.append(replace(part, positions=part.positions[~is_held_out]))
    before, after = (sum(len(part.positions) for part in each) for each in (parts, kept))
    if not all(len(part.positions) for part in kept):
        raise UserError(
            "Every row of a training dataset is in dataset_val too, and validation rows are never trained. "
            "Give dataset_val other rows, or a fraction such as 0.05."
        )
    if after < before:
        log.warning(f"{before - after:,} of {before:,} training samples are left out: they are validation samples too.")
    return kept
