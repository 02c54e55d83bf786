"""Tokenized samples, from one source or several."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from torchtune_neuron.config.row_kinds import ROW_KINDS, RowKind
from torchtune_neuron.config.schema import Config, as_list
from torchtune_neuron.data.encoding.method_rows import with_prompt_targets
from torchtune_neuron.data.encoding.store import Store
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.tokenizers import ChatFormat


@dataclass
class Part:
    """The samples that are used from one source."""

    store: Store
    positions: np.ndarray  # the samples' indices in the store
    weight: float = 1.0  # how many times each sample occurs in an epoch
    files: Sequence[Path] = ()  # the files that were read
    revision: str | None = None  # of a Hub dataset
    content: str = ""  # the source's fingerprint, which no tokenizer or template changes

    @property
    def size(self) -> float:
        """The number of samples that an epoch takes from this source.

        For a long stream it is an estimate, or 0 if the length is unknown.
        """
        report = self.store.report
        scale = 1 if report.estimated_rows is None else report.estimated_rows / report.rows
        return self.weight * len(self.positions) * scale


class Dataset:
    def __init__(self, parts: list[Part], kind: RowKind = ROW_KINDS["chats or pairs"]) -> None:
        self.parts, self.kind = parts, kind
        self.starts = np.cumsum([0, *(len(part.positions) for part in parts)])
        self.tokens, self.trained, self.sequences, self.rows, self.digests, self.first_images = (
            np.concatenate([part.store.samples[name][part.positions] for part in parts])
            for name in ("tokens", "trained", "sequences", "row", "digest", "first_image")
        )
        self.most_targets = int((self.tokens if self.kind.trains_prompts else self.trained).max(initial=0))

    @property
    def has_placeholders(self) -> bool:
        return self.kind.has_placeholders

    @property
    def has_images(self) -> bool:
        return any(part.store.report.images for part in self.parts)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Sample:
        store, position = self._locate(index)
        sample = Sample(store.sequences_of(position), int(index), store.extra_of(position).get("values", {}))
        return with_prompt_targets(sample) if self.kind.trains_prompts else sample

    def extra(self, index: int) -> dict[str, Any]:
        """Returns what a method's encoder kept of a sample's row besides its tokens."""
        store, position = self._locate(index)
        return store.extra_of(position)

    def samples(self, indices: np.ndarray, first_index: int = 0) -> list[Sample]:
        """Returns samples with `first_index` added to their indices, which keeps validation indices distinct."""
        return [replace(self[index], index=first_index + int(index)) for index in indices]

    def largest(self, measure: Callable[[Sample], int]) -> int:
        """Returns the largest value of `measure` over all samples.

        `measure` must be below a sample's token count, so that only the longest samples need to be read.
        """
        largest = 0
        for index in np.argsort(-self.tokens):
            if self.tokens[index] <= largest + 1:
                break
            largest = max(largest, measure(self[index]))
        return max(largest, 1)

    def part_of(self, index: int) -> int:
        return int(np.searchsorted(self.starts, index, side="right")) - 1

    def _locate(self, index: int) -> tuple[Store, int]:
        part = self.parts[number := self.part_of(index)]
        return part.store, part.positions[index - self.starts[number]]

    @property
    def largest_token(self) -> int:
        return max(part.store.report.largest_token for part in self.parts)

    @cached_property
    def fingerprint(self) -> str:
        weights = np.array([part.weight for part in self.parts])
        content = b"".join(array.tobytes() for array in (self.digests, self.trained, weights))
        return hashlib.sha256(content).hexdigest()[:16]


@dataclass
class Data:
    train: Dataset
    validation: Dataset | None
    revisions: dict[str, str | None]  # each source's Hub revision, by its section's dotted key
    chat_format: ChatFormat  # its defaults are the system prompt and variables that all training chats share
    replaces_system_prompt: bool  # whether every chat's own system prompt was replaced by the same one, or removed

    def tokens_in_reports(self, field: str) -> list[int]:
        """Returns the union of one list of token ids, such as `end_tokens`, over the training sources' reports."""
        return sorted({token for part in self.train.parts for token in getattr(part.store.report, field)})

    @property
    def has_images(self) -> bool:
        """Whether a training or validation sample has an image. For a stream, its first rows decide."""
        return self.train.has_images or bool(self.validation and self.validation.has_images)

    @property
    def has_chats(self) -> bool:
        return any(part.store.report.has_chats for part in self.train.parts)


def is_streamed(config: Config) -> bool:
    """Whether the training data is read as the steps need it. If one source is streamed, all are."""
    return any(section.streaming for section in as_list(config.dataset))
