"""Tokenizes each source once, into a folder that is named by a hash of everything that affects the tokens."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.dataset import Part
from torchtune_neuron.data.encoding.encoder import Encoder
from torchtune_neuron.data.encoding.store import Store, StoreWriter, has_same_images, is_whole
from torchtune_neuron.data.readers.rows import Row, first_rows
from torchtune_neuron.data.readers.sources import open_source
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.console import progress
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import cache_dir, make_private

_START_ROWS, _START_CHARACTERS = 1024, 1 << 21
_PACKAGE = Path(__file__).parents[1]
_FOLDERS = ("data", "forest", "tools", "tokenizers", "images", "config", "utils")  # all that data/ may import
_LIBRARIES = ("tokenizers", "sentencepiece", "tiktoken", "jinja2", "pillow")


def tokenized_part(
    section: DatasetSection, name: str, encoder: Encoder, chat_format: ChatFormat, *, is_held_out: bool, to_score: bool
) -> Part:
    """Tokenizes a source into the cache, or finds it there.

    For a stream it stores only the first rows, for planning.
    """
    shapes = encoder.shapes
    source = open_source(section, chat_format.tokenizer, held_out=is_held_out, to_score=to_score)
    content = source.fingerprint()
    reading = replace(
        section, source=str(section.source), weight=1.0, max_lost_share=None, revision=None, on_bad_row=None
    )
    # The same rows name other images from another working folder.
    images = (os.getcwd(), shapes.images.fetches_urls) if chat_format.image_processor else None
    settings = (encoder.options, shapes.kind, name, to_score, reading, source.files, images)
    key = hashlib.sha256(repr((_code_fingerprint(), content, chat_format.fingerprint(), settings)).encode())
    folder = cache_dir() / "data" / key.hexdigest()[:32]
    unfinished = folder.with_suffix(".partial")
    try:
        make_private(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not (is_whole(folder) and has_same_images(folder)):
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
        raise cache_not_writable(folder.parent, error) from None
    store = Store(folder, chat_format)
    return Part(store, np.arange(len(store.samples)), section.weight, source.files, source.revision, content)


def cache_not_writable(folder: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write to {folder}: {error.strerror}. Set TORCHTUNE_NEURON_CACHE to another folder.")


def _start_of(rows: Iterator[tuple[int, Row]], source: Any, encoder: Encoder) -> Iterator[tuple[int, Row]]:
    start = first_rows(rows, _START_ROWS, _START_CHARACTERS)
    if next(rows, None):
        estimate = source.estimated_rows(encoder.shapes.is_header)
        encoder.report.estimated_rows = max(estimate, len(start) + 1) if estimate else 0
    return iter(start)


@cache
def _code_fingerprint(package: Path = _PACKAGE) -> str:
    """Hashes the code that reads and tokenizes, so that an upgrade never reuses the old code's tokens."""
    digest = hashlib.sha256(repr([_installed_version(name) for name in _LIBRARIES]).encode())
    for file in sorted(file for name in _FOLDERS for file in (package / name).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _installed_version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
