"""The reference model's log-probabilities for preference training: computed once, so that it need not stay."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, AdaptedWeights, StoredAdapter
from torchtune_neuron.checkpoint.reading import Read
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.engine import Engine
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.training.run import Run
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.console import progress
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import atomic_file
from torchtune_neuron.utils.hub import ModelFiles

_FORMAT_VERSION = "1"


def reference_log_probs(run: Run, model: TransformerDecoder, reference: str | None = None) -> Tensor:
    """The reference's log-probabilities of each pair's two answers: [samples, 2], by `Forest.samples`.

    `reference` is a model or an adapter; without it, the starting weights serve. They pass through `model`, which holds
    its own again afterwards.
    """
    data, config, saved = run.data, run.config, run.saved or TrainerState()
    stream, order = None if run.batches.has_fixed_indices else run.batches, []
    if stream:
        if not config.global_batch_size:
            raise UserError("The reference's values are kept for each pair, so a stream needs global_batch_size.")
        stream.seek(saved.step, saved.stream)
        # Its samples are numbered as they come.
        order = [stream.sample_count, config.global_batch_size, config.seed, config.shuffle, config.drop_last]
    key = repr((run.batches.fingerprint, data.validation and data.validation.fingerprint, reference, *order))
    is_renumbered = stream and saved.settings.get("global_batch_size") != config.global_batch_size
    table = stored = None if is_renumbered or run.changed else _stored(run, key)
    if table is None:
        table = torch.full((run.batches.sample_count + len(data.validation or ()), 2), torch.nan)
    batches: Any = None if stream else list(_batches_lacking(run, table))
    if stream and stored is None:
        batches = (stream.batch(step).samples for step in range(saved.step + 1, stream.total_steps + 1))
    if batches:
        borrows = bool(reference or run.checkpoint)
        if borrows:
            run.runtime.load(model, _weights(run, reference) if reference else run.runtime.starting_weights())
        _fill(table, run, model, batches)
        if borrows:
            run.load_weights(model)
    if run.group.is_main and not run.backend.only_traces:
        with atomic_file(run.folder.reference_file) as partial:
            partial.write_bytes(save({"log_probs": table}, {"format_version": _FORMAT_VERSION, "key": key}))
    return table.nan_to_num().to(run.backend.device)


def _stored(run: Run, key: str) -> Tensor | None:
    file = RunFolder(run.checkpoint.parent).reference_file if run.checkpoint else None
    table = None
    if file and file.is_file() and run.group.is_main:
        with suppress(SafetensorError), safe_open(file, "pt") as opened:  # a damaged one is computed again
            if opened.metadata() == {"format_version": _FORMAT_VERSION, "key": key}:
                table = opened.get_tensor("log_probs").clone()
    return run.group.broadcast(table)


def _batches_lacking(run: Run, table: Tensor) -> Iterator[np.ndarray]:
    """Yields the batches whose values the table lacks.

    The run's own steps, so that the first loss is exactly ln 2 in any dtype.
    """
    lacking = table[: len(run.data.train), 0].isnan().numpy()
    for batch in run.batches:
        if lacking[batch.samples].any():
            lacking[batch.samples] = False
            yield batch.samples


def _fill(table: Tensor, run: Run, model: TransformerDecoder, batches: Iterable[np.ndarray]) -> None:
    training = (run.training_batch(batch) for batch in progress(batches, desc="Reference", leave=False))
    found = torch.zeros(len(table), 3, dtype=torch.float64)  # the two sums, and how often they were computed
    with Engine(run.runtime, model).evaluating():
        for forest in (
            forest for work in chain(training, run.validation_batches()) for forest in run.runtime.forests(work)
        ):
            by_answer = forest.sum_by_answer(model(forest))
            run.backend.flush()
            samples, sums = forest.samples.cpu().numpy(), by_answer.cpu().double().numpy()
            # A pair that an earlier step held keeps that step's value.
            is_new = (samples >= 0) & (found.numpy()[samples, 2] == 0)
            found.numpy()[samples[is_new]] = np.c_[sums[is_new], np.ones(is_new.sum())]
    found = run.group.sum(run.runtime.placement.reported(found))
    table.copy_(torch.where(table.isnan(), (found[:, :2] / found[:, 2:]).float(), table))


def _weights(run: Run, name: str) -> Read:
    files, lora_spec, base = ModelFiles.find(name), run.runtime.lora_spec, run.job.base
    if (files.folder / ADAPTER_CONFIG).is_file():
        adapter = StoredAdapter(files)
        adapter.require_base(base)
        if lora_spec is None:
            return AdaptedWeights(base, adapter.lora_spec, adapter).merged.for_dtype(
                PRECISIONS[run.config.dtype].computed
            )
        if any(
            getattr(adapter.lora_spec, key) != getattr(lora_spec, key) for key in ("rank", "alpha", "targets", "dora")
        ):
            raise UserError(
                f"dpo.reference: the adapter {name} must have this run's rank, alpha and targets. Or merge it."
            )
        return AdaptedWeights(base, lora_spec, adapter).read
    other = ModelSource(files)
    if other.original_vocab_size == base.original_vocab_size:
        other = other.with_vocabulary(base.architecture.vocab_size)
    if other.architecture != base.architecture:
        raise UserError(f"dpo.reference: {name} must have the architecture and vocabulary of {base.name}.")
    return AdaptedWeights(other, lora_spec, None).read if lora_spec else other.read
