"""Whether the data or a model has plainly changed, for a checkpoint that holds no digests of them.

Such a one has only its settings, a fingerprint of its tokens, its model card and its metrics. Tokens differ between
releases on the same files, so another fingerprint proves nothing by itself.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.data.dataset import Dataset, Part, is_streamed
from torchtune_neuron.data.steps import StoredBatches
from torchtune_neuron.job.job import Job, Prepared
from torchtune_neuron.training.storage.inputs import files_digest, weights_at, weights_digest
from torchtune_neuron.training.storage.result import card_counts
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed


def has_same_tokens(saved: TrainerState, prepared: Prepared) -> bool:
    return saved.data in (prepared.batches.fingerprint, _split_as_then(saved, prepared).fingerprint)


def has_other_rows(saved: TrainerState, folder: Path, prepared: Prepared) -> bool:
    """Whether the training files were written after `folder`, and do not fit what it records of them."""
    parts = prepared.data.train.parts
    written = (folder / "README.md").stat().st_mtime if (folder / "README.md").is_file() else 0
    are_older = all(part.files and all(file.stat().st_mtime <= written for file in part.files) for part in parts)
    sources = [each.get("source") for each in as_list(saved.settings.get("dataset"))]
    are_in_place = sources == [each.source for each in as_list(prepared.job.config.dataset)]
    if (are_older and are_in_place) or is_streamed(prepared.job.config) or not (count := card_counts(folder)[1]):
        return False
    dataset = _split_as_then(saved, prepared)
    if count == len(dataset):
        return _has_other_lengths(saved, RunFolder(folder.parent), dataset, prepared.job)
    reports = [part.store.report for part in parts]
    left_out = sum(report.rows + sum(rows for rows, _ in report.skipped.values()) for report in reports)
    left_out -= sum(len(part.store.samples) for part in parts)
    return not len(dataset) < count <= len(dataset) + left_out  # rows that are left out now may have been trained


def is_other_source(then: Any, now: Any, part: Part) -> bool:
    """Whether a dataset's `source` names other data than it did. If the old file is gone, it may have moved."""
    if then == now:
        return False
    if isinstance(then, str) and (old := Path(then).expanduser()).exists():
        files = sorted(old.rglob("*")) if old.is_dir() else [old]
        known = {files_digest([file]) for file in files if file.is_file()}
        return any(files_digest([file]) not in known for file in part.files)
    return not part.files and not (isinstance(now, str) and Path(now).expanduser().exists())


def is_other_model(then: Any, now: Any, digest: str) -> bool:
    """Whether a key names another model than it did. `digest` is that of the model that it names now."""
    if then == now:
        return False
    if not (isinstance(then, str) and isinstance(now, str)):
        return None in (then, now)
    if Path(then).expanduser().is_dir():
        with suppress(UserError):
            return weights_digest(weights_at(then)) != digest
    return not Path(now).expanduser().is_dir()  # a folder may be the old one moved, or a download


def _split_as_then(saved: TrainerState, prepared: Prepared) -> Dataset:
    """The training samples as those releases chose them, which kept the copies of validation samples."""
    fraction, parts = saved.settings.get("dataset_val"), []
    for number, part in enumerate(prepared.data.train.parts):
        positions = np.arange(len(part.store.samples))
        if isinstance(fraction, float):
            seed = derive_seed(saved.settings.get("seed", 0), "validation", number) % 2**32
            held_out = min(max(1, round(fraction * len(positions))), len(positions) - 1)
            positions = np.sort(np.random.RandomState(seed).permutation(positions)[held_out:])
        parts.append(replace(part, positions=positions))
    return Dataset(parts)


def _has_other_lengths(saved: TrainerState, run: RunFolder, dataset: Dataset, job: Job) -> bool:
    """Whether some logged steps were longer than they are now, and some shorter. A new template moves all one way."""
    keys = ("seed", "shuffle", "global_batch_size", "max_steps_per_epoch", "max_seq_len", "drop_last")
    is_same_order = all(saved.settings.get(key) == getattr(job.config, key) for key in keys)
    if not is_same_order or not job.config.global_batch_size or job.method.generation:
        return False
    batches, gaps = StoredBatches(dataset, job.config), []
    for line in run.metrics.lines():
        if 0 < line["step"] <= min(saved.step, batches.total_steps) and type(line.get("tokens")) is int:
            gaps.append(line["tokens"] - int(dataset.tokens[batches.batch(line["step"]).samples].sum()))
    return min(gaps, default=0) < 0 < max(gaps, default=0)
