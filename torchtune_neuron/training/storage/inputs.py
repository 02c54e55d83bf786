"""Digests of a run's data and models. They do not depend on paths, file times, the tokenizer or the template."""

import hashlib
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, StoredAdapter
from torchtune_neuron.checkpoint.reading import StoredTensors
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.data.dataset import Data, Dataset, Part, is_streamed
from torchtune_neuron.job.job import Job
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.hub import ModelFiles

_VALUES_READ = 1 << 25  # from each model, whatever its size
_STREAM_BLOCKS, _BLOCK_BYTES = 64, 1 << 18  # how much of a streamed file is read


def data_digests(job: Job, data: Data) -> dict[str, str]:
    """Returns a digest of the source files under each dataset key, and under "KEY samples" a digest of the samples.

    The samples' digest does depend on the tokenizer. If it is unchanged, a rewritten file still has the same rows.
    """
    streams = is_streamed(job.config)
    digests = {"dataset": _digest(_source_digest(part, streams) for part in data.train.parts)}
    if not streams:  # only the start of a stream is tokenized in advance
        digests["dataset samples"] = _samples_digest(data.train, job)
    if data.validation:
        digests["dataset_val samples"] = _samples_digest(data.validation, job)
        if not isinstance(job.config.dataset_val, float):
            digests["dataset_val"] = _digest(_source_digest(part, False) for part in data.validation.parts)
    return digests


def model_digests(job: Job) -> dict[str, str]:
    """Returns a digest of each model's weights, by the config key that names the model. It may download them."""
    digests = {"model": weights_digest(job.base.stored)}
    for role, model in job.frozen_models.items():
        digests[job.method.frozen_models[role].name_key] = weights_digest(model.stored)
    digests["lora.init_from"] = weights_digest(job.first_adapter.tensors if job.first_adapter else None)
    with suppress(UserError):  # a resumed run has the reference's log-probabilities, so its weights may be gone
        digests["dpo.reference"] = weights_digest(weights_at(job.method.reference) if job.method.reference else None)
    return digests


def weights_at(name: str) -> StoredTensors | None:
    files = ModelFiles.find(name)
    return StoredAdapter(files).tensors if (files.folder / ADAPTER_CONFIG).is_file() else ModelSource(files).stored


def weights_digest(stored: StoredTensors | None) -> str:
    """Hashes each tensor, however the files are sharded: a small one in full, a large one's first and last rows."""
    if stored is None:
        return "none"
    digest = hashlib.sha256()
    for name, shape in sorted(stored.shapes.items()):
        digest.update(f"{name}{shape}".encode())
        rows = max(1, _VALUES_READ // (2 * len(stored.shapes) * max(1, math.prod(shape[1:]))))
        is_large = bool(shape) and shape[0] > 2 * rows
        for region in [(slice(0, rows),), (slice(shape[0] - rows, shape[0]),)] if is_large else [()]:
            digest.update(stored.read(name, region).to(torch.float32).numpy().tobytes())
    return digest.hexdigest()[:16]


def files_digest(files: Iterable[Path], is_streamed: bool = False) -> str:
    return _digest(_file_digest(file, is_streamed) for file in files)


def _source_digest(part: Part, is_streamed: bool) -> str:
    return (files_digest(part.files, is_streamed) if part.files else part.content) + part.store.report.image_digest


def _file_digest(path: Path, is_streamed: bool) -> str:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            if not is_streamed or size <= _STREAM_BLOCKS * _BLOCK_BYTES:
                return hashlib.file_digest(file, "sha256").hexdigest()
            digest = hashlib.sha256(str(size).encode())
            for block in range(_STREAM_BLOCKS):
                file.seek(block * (size - _BLOCK_BYTES) // (_STREAM_BLOCKS - 1))
                digest.update(file.read(_BLOCK_BYTES))
            return digest.hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _samples_digest(dataset: Dataset, job: Job) -> str:
    digest = hashlib.sha256(dataset.digests.tobytes() + dataset.trained.tobytes())
    if job.method.row_kind.has_more_than_tokens:  # such as labels, answers and margins
        for index in range(len(dataset)):
            rejected = [sequence.rejected for sequence in dataset[index].sequences]
            digest.update(json.dumps([rejected, dataset.extra(index)], sort_keys=True).encode())
    return digest.hexdigest()[:16]


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
