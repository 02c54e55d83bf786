"""Tokenized samples on disk: flat arrays, appended to once and then memory-mapped."""

import dataclasses
import hashlib
import json
import zlib
from array import array
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.data.encoding.report import Report
from torchtune_neuron.data.encoding.turns import Span
from torchtune_neuron.forest.sample import TokenSequence
from torchtune_neuron.utils.files import read_json

_REPORT, _CHECKSUM = "report.json", "checksum"
_ARRAYS = {
    "tokens": np.dtype("i4"),
    "spans": np.dtype([("start", "i4"), ("end", "i4"), ("weight", "f4")]),
    "sequences": np.dtype([("token", "i8"), ("tokens", "i4"), ("span", "i8"), ("spans", "i4"), ("rejected", "?")]),
    "samples": np.dtype(
        [
            ("sequence", "i8"),
            ("sequences", "i4"),
            ("row", "i8"),
            ("tokens", "i4"),
            ("trained", "i4"),
            ("digest", "u8"),
            ("extra", "i8"),
            ("extra_bytes", "i4"),
        ]
    ),
    "answers": np.dtype([("sample", "i8"), ("digest", "u8"), ("is_last", "?")]),  # see answer_digests.py
    "extras": np.dtype("u1"),  # JSON: the data of a row that a method needs besides its tokens
}
IDENTITY = "identity"  # the key in a row's extras of anything that tells it from rows with the same tokens


class Spanned(NamedTuple):
    """A token sequence as it is stored. Its spans are the trained ranges, counted in tokens."""

    ids: list[int]
    spans: list[Span]
    rejected: bool = False


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self._tokens = self._spans = self._sequences = self._extras = self._digested_samples = 0

    def append_answer_digests(self, samples: list[list[int]]) -> None:
        """Appends the digests of each sample's answers, in the order in which the samples are appended."""
        records = [
            (sample, digest, digest == digests[-1])
            for sample, digests in enumerate(samples, self._digested_samples)
            for digest in digests
        ]
        self._files["answers"].write(np.array(records, _ARRAYS["answers"]).tobytes())
        self._digested_samples += len(samples)

    def append(self, samples: list[tuple[int, list[Spanned]]], extras: Mapping[int, Any]) -> np.ndarray:
        """Appends (row number, sample) pairs, with `extras` by row number. Returns all their tokens."""
        tokens = array("i")
        records: dict[str, list] = {"spans": [], "sequences": [], "samples": []}
        for row, sequences in samples:
            first, trained = len(tokens), 0
            for ids, spans, rejected in sequences:
                records["sequences"].append((self._tokens + len(tokens), len(ids), self._spans, len(spans), rejected))
                records["spans"] += spans
                tokens.fromlist(ids)
                self._spans += len(spans)
                trained += sum(span.end - span.start for span in spans)
            content = hashlib.sha1(tokens[first:], usedforsecurity=False)
            if IDENTITY in extras.get(row, ()):
                content.update(json.dumps(extras[row][IDENTITY], default=str, sort_keys=True).encode())
            digest = int.from_bytes(content.digest()[:8])
            extra = json.dumps(extras[row], default=str).encode() if row in extras else b""
            counts = len(tokens) - first, trained
            records["samples"].append((self._sequences, len(sequences), row, *counts, digest, self._extras, len(extra)))
            self._extras += self._files["extras"].write(extra)
            self._sequences += len(sequences)
        self._tokens += len(tokens)
        self._files["tokens"].write(tokens)
        for name, rows in records.items():
            self._files[name].write(np.array(rows, _ARRAYS[name]).tobytes())
        return np.frombuffer(tokens, np.int32)

    def finish(self, report: Report) -> None:
        fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
        (self._folder / _REPORT).write_text(json.dumps(fields))
        self.close()
        (self._folder / _CHECKSUM).write_bytes(_checksum(self._folder))


def is_whole(folder: Path) -> bool:
    """Whether a store exists and has not been damaged, for example by a full disk, a crash or a partial copy."""
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except FileNotFoundError:
        return False


def _checksum(folder: Path) -> bytes:
    total = 0
    for name in (*_ARRAYS, _REPORT):
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                total = zlib.crc32(block, total)
    return total.to_bytes(4)


class Store:
    def __init__(self, folder: Path) -> None:
        self.report = Report(**read_json(folder / _REPORT))
        self._tokens, self._spans, self._sequences, self.samples, self.answers, self._extras = (
            np.memmap(folder / name, dtype, "r").view(np.ndarray)
            if (folder / name).stat().st_size
            else np.zeros(0, dtype)
            for name, dtype in _ARRAYS.items()
        )

    def sequences_of(self, sample: int) -> list[TokenSequence]:
        first, count = self.samples[sample].item()[:2]
        sequences = []
        for token, tokens, span, spans, rejected in self._sequences[first : first + count].tolist():
            ids = self._tokens[token : token + tokens]
            sequences.append(weighted(ids, self._spans[span : span + spans].tolist(), rejected))
        return sequences

    def extra_of(self, sample: int) -> dict[str, Any]:
        start, size = self.samples[sample].item()[-2:]
        return json.loads(self._extras[start : start + size].tobytes() or b"{}")


def weighted(ids: np.ndarray | list[int], spans: list[Span], rejected: bool) -> TokenSequence:
    """Returns a sequence with one loss weight per token, taken from its spans."""
    weights = np.zeros(len(ids), np.float32)
    for start, end, weight in spans:
        weights[start:end] = weight
    return TokenSequence(np.asarray(ids, np.int32), weights, rejected)
