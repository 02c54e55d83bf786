"""Precomputes the reference model's log-probabilities for preference training, so no second model stays in memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from torchtune_neuron.checkpoint.adapted_weights import AdaptedWeights
from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, StoredAdapter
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
    """Returns the reference model's log-probabilities of each pair's chosen and rejected answers.

    The result is [samples, 2], indexed by `Forest.samples`. `reference` names a model or an adapter, and defaults to
    the starting weights. The reference is loaded into `model` temporarily, and its own weights are then restored.
    """
    data, config, saved = run.data, run.config, run.saved or TrainerState()
    stream, order = None if run.batches.has_fixed_indices else run.batches, []
    if stream:
        if not config.global_batch_size:
            raise UserError(
                "Reference log-probabilities are stored for each pair, so a streamed dataset needs global_batch_size. "
                "Set that key."
            )
        stream.seek(saved.step, saved.stream)
        # A stream's samples are numbered in the order that they arrive, which these settings determine.
        order = [stream.sample_count, config.global_batch_size, config.seed, config.shuffle, config.drop_last]
    key = repr((run.batches.fingerprint, data.validation and data.validation.fingerprint, reference, *order))
    is_renumbered = stream and saved.settings.get("global_batch_size") != config.global_batch_size
    log_probs = stored = None if is_renumbered or run.changed else _stored(run, key)
    if log_probs is None:
        log_probs = torch.full((run.batches.sample_count + len(data.validation or ()), 2), torch.nan)
    batches: Any = None if stream else list(_batches_to_compute(run, log_probs))
    if stream and stored is None:
        batches = (stream.batch(step).samples for step in range(saved.step + 1, stream.total_steps + 1))
    if batches:
        swaps_weights = bool(reference or run.checkpoint)
        if swaps_weights:
            run.runtime.load(model, _weights(run, reference) if reference else run.runtime.starting_weights())
        _fill(log_probs, run, model, batches)
        if swaps_weights:
            run.load_weights(model)
    if run.group.is_main and not run.backend.only_traces:
        with atomic_file(run.folder.reference_file) as partial:
            partial.write_bytes(save({"log_probs": log_probs}, {"format_version": _FORMAT_VERSION, "key": key}))
    return log_probs.nan_to_num().to(run.backend.device)


def _stored(run: Run, key: str) -> Tensor | None:
    file = RunFolder(run.checkpoint.parent).reference_file if run.checkpoint else None
    log_probs = None
    if file and file.is_file() and run.group.is_main:
        with suppress(SafetensorError), safe_open(file, "pt") as opened:  # a damaged file is recomputed
            if opened.metadata() == {"format_version": _FORMAT_VERSION, "key": key}:
                log_probs = opened.get_tensor("log_probs").clone()
    return run.group.broadcast(log_probs)


def _batches_to_compute(run: Run, log_probs: Tensor) -> Iterator[np.ndarray]:
    """Yields the batches that have a sample whose log-probabilities are missing.

    These are the run's own training batches, so that the first loss is exactly ln 2 in any dtype.
    """
    is_missing = log_probs[: len(run.data.train), 0].isnan().numpy()
    for batch in run.batches:
        if is_missing[batch.samples].any():
            is_missing[batch.samples] = False
            yield batch.samples


def _fill(log_probs: Tensor, run: Run, model: TransformerDecoder, batches: Iterable[np.ndarray]) -> None:
    training = (run.training_batch(batch) for batch in progress(batches, desc="Reference", leave=False))
    computed = torch.zeros(len(log_probs), 3, dtype=torch.float64)  # two sums, and a count of computations
    with Engine(run.runtime, model).evaluating():
        batches_to_score = chain(training, run.validation_batches())
        for forest in chain.from_iterable(map(run.runtime.forests, batches_to_score)):
            by_answer = forest.sum_by_answer(model(forest))
            run.backend.flush()
            samples, sums = forest.samples.cpu().numpy(), by_answer.cpu().double().numpy()
            # A pair that also appeared in an earlier step keeps the value from that step.
            is_new = (samples >= 0) & (computed.numpy()[samples, 2] == 0)
            computed.numpy()[samples[is_new]] = np.c_[sums[is_new], np.ones(is_new.sum())]
    computed = run.group.sum(run.runtime.placement.reported(computed))
    log_probs.copy_(torch.where(log_probs.isnan(), (computed[:, :2] / computed[:, 2:]).float(), log_probs))


def _weights(run: Run, name: str) -> Read:
    files, lora_spec, base = ModelFiles.find(name), run.runtime.lora_spec, run.job.base
    with_adapter = partial(AdaptedWeights, device=run.backend.encoding_device)
    if (files.folder / ADAPTER_CONFIG).is_file():
        adapter = StoredAdapter(files)
        adapter.require_base(base)
        if lora_spec is None:
            return with_adapter(base, adapter.lora_spec, adapter).merged.for_dtype(
                PRECISIONS[run.config.dtype].computed
            )
        keys = "rank", "alpha", "targets", "dora", "adapts_vision"
        if any(getattr(adapter.lora_spec, key) != getattr(lora_spec, key) for key in keys):
            raise UserError(
                f"dpo.reference: the adapter {name} must have this run's rank, alpha and targets, and the same "
                "vision.train_tower. Match them, or name a model with that adapter merged in."
            )
        return with_adapter(base, lora_spec, adapter).read
    other = ModelSource(files)
    if other.original_vocab_size == base.original_vocab_size:
        other = other.with_vocabulary(base.architecture.vocab_size)
    if base.architecture.vision and other.has_vision:
        other = other.with_vision()
    if other.architecture != base.architecture:
        raise UserError(f"dpo.reference: {name} must have the architecture and vocabulary of {base.name}.")
    return with_adapter(other, lora_spec, None).read if lora_spec else other.read
