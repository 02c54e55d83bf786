"""Tokenized samples on disk: flat arrays, appended to once and then memory-mapped."""

import dataclasses
import hashlib
import json
import zlib
from array import array
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.data.encoding.placing import place_images
from torchtune_neuron.data.encoding.report import Report
from torchtune_neuron.data.encoding.turns import Span
from torchtune_neuron.data.readers.image_files import Stamp, stamp_of
from torchtune_neuron.forest.sample import PlacedImage, TokenSequence
from torchtune_neuron.images import Image, ImageSource
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.files import read_json

_REPORT, _IMAGE_FILES, _CHECKSUM = "report.json", "image_files.jsonl", "checksum"
_ARRAYS = {
    "tokens": np.dtype("i4"),
    "spans": np.dtype([("start", "i4"), ("end", "i4"), ("weight", "f4")]),
    "sequences": np.dtype(
        [
            ("token", "i8"),
            ("tokens", "i4"),
            ("span", "i8"),
            ("spans", "i4"),
            ("rejected", "?"),
            ("image", "i8"),
            ("images", "i4"),
        ]
    ),
    "samples": np.dtype(
        [
            ("sequence", "i8"),
            ("sequences", "i4"),
            ("row", "i8"),
            ("tokens", "i4"),
            ("trained", "i4"),
            ("digest", "u8"),
            ("first_image", "u8"),  # its digest, or 0
            ("extra", "i8"),
            ("extra_bytes", "i4"),
        ]
    ),
    "answers": np.dtype([("sample", "i8"), ("digest", "u8"), ("is_last", "?")]),  # see answer_digests.py
    "images": np.dtype([("sample", "i8"), ("digest", "u8"), ("extra", "i8"), ("extra_bytes", "i4")]),
    "extras": np.dtype("u1"),  # JSON: the data of a row that a method needs besides its tokens, and images' sources
}
IDENTITY = "identity"  # the key in a row's extras of anything that tells it from rows with the same tokens


class Spanned(NamedTuple):
    """A token sequence as it is stored. Its spans are the trained ranges, counted in tokens."""

    ids: list[int]
    spans: list[Span]
    rejected: bool = False
    images: tuple[PlacedImage, ...] = ()


class StoreWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        self._tokens = self._spans = self._sequences = self._extras = self._digested_samples = 0
        self._samples = self._images = 0
        self._image_files = self.enter_context((folder / _IMAGE_FILES).open("w", encoding="ascii"))

    def note_image_file(self, path: Path, stamp: Stamp) -> None:
        """Records a file on which the samples depend. A missing or broken one counts, since it may be mended."""
        self._image_files.write(json.dumps([str(path), stamp]) + "\n")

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
        records: dict[str, list] = {"spans": [], "sequences": [], "samples": [], "images": []}
        for row, sequences in samples:
            first, trained = len(tokens), 0
            images: list[Image] = []
            for ids, spans, rejected, placed in sequences:
                own = self._tokens + len(tokens), len(ids), self._spans, len(spans), rejected
                records["sequences"].append((*own, self._images + len(images), len(placed)))
                images += [each.image for each in placed]
                records["spans"] += spans
                tokens.fromlist(ids)
                self._spans += len(spans)
                trained += sum(span.end - span.start for span in spans)
            records["images"] += map(self._image_record, images)
            content = tokens[first:].tobytes()
            if IDENTITY in extras.get(row, ()):
                content += json.dumps(extras[row][IDENTITY], default=str, sort_keys=True).encode()
            digests = sample_digest(content, images), _short_digest(images[0]) if images else 0
            extra = json.dumps(extras[row], default=str).encode() if row in extras else b""
            counts = len(tokens) - first, trained
            records["samples"].append(
                (self._sequences, len(sequences), row, *counts, *digests, self._extras, len(extra))
            )
            self._extras += self._files["extras"].write(extra)
            self._sequences += len(sequences)
            self._images += len(images)
            self._samples += 1
        self._tokens += len(tokens)
        self._files["tokens"].write(tokens)
        for name, rows in records.items():
            self._files[name].write(np.array(rows, _ARRAYS[name]).tobytes())
        return np.frombuffer(tokens, np.int32)

    def _image_record(self, image: Image) -> tuple[int, ...]:
        source, start = image.source, self._extras
        file = source.file()
        if source.bytes_held:
            self.note_image_file(file, stamp_of(file))
        described = json.dumps([source.digest, source.width, source.height, source.name, str(file)])
        self._extras += self._files["extras"].write(described.encode())
        return self._samples, _short_digest(image), start, self._extras - start

    def finish(self, report: Report) -> None:
        fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
        (self._folder / _REPORT).write_text(json.dumps(fields))
        self.close()
        (self._folder / _CHECKSUM).write_bytes(_checksum(self._folder))


def sample_digest(tokens: bytes, images: Iterable[Image]) -> int:
    """Identifies a sample. Two images of one size have the same tokens, so their keys count too."""
    keys = "".join(image.key for image in images).encode()
    return int.from_bytes(hashlib.sha1(tokens + keys, usedforsecurity=False).digest()[:8])


def _short_digest(image: Image) -> int:
    return int(image.source.digest[:16], 16)


def has_same_images(folder: Path) -> bool:
    """Whether no image file has been written, replaced, removed or added since a whole store read it."""
    with (folder / _IMAGE_FILES).open(encoding="ascii") as lines:
        return all(list(stamp_of(path)) == stamp for path, stamp in map(json.loads, lines))


def is_whole(folder: Path) -> bool:
    """Whether a store exists and has not been damaged, for example by a full disk, a crash or a partial copy."""
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except FileNotFoundError:
        return False


def _checksum(folder: Path) -> bytes:
    total = 0
    for name in (*_ARRAYS, _REPORT, _IMAGE_FILES):
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                total = zlib.crc32(block, total)
    return total.to_bytes(4)


class Store:
    def __init__(self, folder: Path, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self.report = Report(**read_json(folder / _REPORT))
        self._tokens, self._spans, self._sequences, self.samples, self.answers, self.images, self._extras = (
            np.memmap(folder / name, dtype, "r").view(np.ndarray)
            if (folder / name).stat().st_size
            else np.zeros(0, dtype)
            for name, dtype in _ARRAYS.items()
        )

    def sequences_of(self, sample: int) -> list[TokenSequence]:
        first, count = self.samples[sample].item()[:2]
        sequences = []
        for token, tokens, span, spans, rejected, image, images in self._sequences[first : first + count].tolist():
            ids = self._tokens[token : token + tokens]
            placed = place_images(ids, [self.image_at(image + index) for index in range(images)], self._format)
            sequences.append(weighted(ids, self._spans[span : span + spans].tolist(), rejected, placed))
        return sequences

    def image_at(self, index: int) -> Image:
        start, size = self.images[index].item()[-2:]
        digest, width, height, name, file = json.loads(self._extras[start : start + size].tobytes())
        return self._format.require_image_processor().prepare(ImageSource(digest, width, height, name, Path(file)))

    def extra_of(self, sample: int) -> dict[str, Any]:
        start, size = self.samples[sample].item()[-2:]
        return json.loads(self._extras[start : start + size].tobytes() or b"{}")


def weighted(
    ids: np.ndarray | list[int], spans: list[Span], rejected: bool, images: tuple[PlacedImage, ...]
) -> TokenSequence:
    """Returns a sequence with one loss weight per token, taken from its spans."""
    weights = np.zeros(len(ids), np.float32)
    for start, end, weight in spans:
        weights[start:end] = weight
    return TokenSequence(np.asarray(ids, np.int32), weights, rejected, images=images)
