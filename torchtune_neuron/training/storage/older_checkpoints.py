"""Detects clear changes of data or model for an older checkpoint, which has no digests of them.

Such a checkpoint has only its settings, a fingerprint of its tokens, its model card and its metrics. Different releases
tokenize the same files differently, so a changed fingerprint proves nothing by itself.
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
    return saved.data in (prepared.batches.fingerprint, _dataset_as_saved(saved, prepared).fingerprint)


def has_other_rows(saved: TrainerState, folder: Path, prepared: Prepared) -> bool:
    """Returns whether the training files are newer than `folder` and disagree with what it records about them."""
    parts = prepared.data.train.parts
    written = (folder / "README.md").stat().st_mtime if (folder / "README.md").is_file() else 0
    are_older = all(part.files and all(file.stat().st_mtime <= written for file in part.files) for part in parts)
    sources = [section.get("source") for section in as_list(saved.settings.get("dataset"))]
    are_in_place = sources == [section.source for section in as_list(prepared.job.config.dataset)]
    if (are_older and are_in_place) or is_streamed(prepared.job.config) or not (count := card_counts(folder)[1]):
        return False
    dataset = _dataset_as_saved(saved, prepared)
    if count == len(dataset):
        return _has_other_lengths(saved, RunFolder(folder.parent), dataset, prepared.job)
    reports = [part.store.report for part in parts]
    left_out = sum(report.rows + sum(rows for rows, _ in report.skipped.values()) for report in reports)
    left_out -= sum(len(part.store.samples) for part in parts)
    return not len(dataset) < count <= len(dataset) + left_out  # rows dropped now may have been kept then


def is_other_source(then: Any, now: Any, part: Part) -> bool:
    """Returns whether a dataset's `source` now names different data. If the old file is gone, it may have moved."""
    if then == now:
        return False
    if isinstance(then, str) and (old := Path(then).expanduser()).exists():
        files = sorted(old.rglob("*")) if old.is_dir() else [old]
        known = {files_digest([file]) for file in files if file.is_file()}
        return any(files_digest([file]) not in known for file in part.files)
    return not part.files and not (isinstance(now, str) and Path(now).expanduser().exists())


def is_other_model(then: Any, now: Any, digest: str) -> bool:
    """Returns whether a config key now names a different model. `digest` is that of the model it names now."""
    if then == now:
        return False
    if not (isinstance(then, str) and isinstance(now, str)):
        return None in (then, now)
    if Path(then).expanduser().is_dir():
        with suppress(UserError):
            return weights_digest(weights_at(then)) != digest
    return not Path(now).expanduser().is_dir()  # a local folder may be the old model, moved or downloaded


def _dataset_as_saved(saved: TrainerState, prepared: Prepared) -> Dataset:
    """Returns the training samples as the older releases chose them: copies of validation samples stayed in."""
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
    """Returns whether some logged steps had more tokens than they would now, and others had fewer.

    That points to different rows, because a changed template moves every step's count in the same direction.
    """
    keys = ("seed", "shuffle", "global_batch_size", "max_steps_per_epoch", "max_seq_len", "drop_last")
    is_same_order = all(saved.settings.get(key) == getattr(job.config, key) for key in keys)
    if not is_same_order or not job.config.global_batch_size or job.method.generation:
        return False
    batches, gaps = StoredBatches(dataset, job.config), []
    for line in run.metrics.lines():
        if 0 < line["step"] <= min(saved.step, batches.total_steps) and type(line.get("tokens")) is int:
            gaps.append(line["tokens"] - int(dataset.tokens[batches.batch(line["step"]).samples].sum()))
    return min(gaps, default=0) < 0 < max(gaps, default=0)
