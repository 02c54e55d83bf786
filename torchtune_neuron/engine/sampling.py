"""Samples from the model that is being trained. There is no separate inference engine whose weights need syncing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchtune_neuron.engine.frozen_tower import keep_frozen_outputs
from torchtune_neuron.engine.runtime import Runtime
from torchtune_neuron.generation.loading import stop_tokens
from torchtune_neuron.generation.request import Request, SamplingModel
from torchtune_neuron.generation.sampler import Completion, Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.qat import rounded_once
from torchtune_neuron.parallel.placement import frozen_vision

_SPARE_BYTES = 1 << 27  # for the KV cache when the plan reserves none; less than a pass frees


class TrainedSampler:
    """Runs an unsharded twin of the model, which borrows the model's weights while it samples."""

    def __init__(self, runtime: Runtime, model: TransformerDecoder) -> None:
        job, backend = runtime.job, runtime.backend
        self._runtime, self._model = runtime, model
        self._twin = runtime.assembled().eval()
        backend.tune(self._twin, backend.tuned_classes(is_compiled=False))
        self._twin.vocabulary = backend.vocabulary(is_compiled=False)
        if runtime.tower_cache and frozen_vision(model):
            keep_frozen_outputs(self._twin, runtime.tower_cache)
        self.stop_tokens = stop_tokens(job.base.files.folder if job.base.files else None, job.chat_format)

    @property
    def matches_model(self) -> bool:
        """Whether the twin has the same parameters as the model. A recipe may have changed the model's modules."""
        self._runtime.placement.reshard(self._model)
        return _shapes(self._twin) == _shapes(self._model)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Every process passes all the requests and gets all the completions, but decodes only its own portion."""
        group = self._runtime.group
        own = [request._replace(sampling=sampling) for request in requests[group.rank :: group.size]]
        with self.open() as sampler:
            by_rank = group.gather(sampler.complete(own))
        return [by_rank[index % group.size][index // group.size] for index in range(len(requests))]

    @contextmanager
    def open(self) -> Iterator[Sampler]:
        """Yields this process's sampler, with the current weights. Every process must enter, to gather the weights."""
        runtime, tokenizer = self._runtime, self._runtime.job.chat_format.tokenizer
        model = SamplingModel(
            self._twin, runtime.backend, self.stop_tokens, tokenizer.vocab_size, tokenizer.decode, runtime.plan.compile
        )
        model = model._replace(context=max(self._twin.architecture.max_seq_len, runtime.plan.packer.max_seq_len))
        with self._borrowed_weights(), rounded_once(self._twin):
            yield Sampler(model, runtime.plan.memory.cache or _SPARE_BYTES, runtime.plan.packer.tokens_per_pass)

    @contextmanager
    def _borrowed_weights(self) -> Iterator[None]:
        placement, twin = self._runtime.placement, self._twin
        placement.reshard(self._model)
        empty = dict(twin.named_parameters())
        # These keep their dtype, so that the twin and the model share the cache of their outputs.
        not_cast = set((frozen_vision(self._model) or nn.Module()).parameters())
        for name, parameter in self._model.named_parameters():
            # Cast once here, rather than for every generated token.
            is_cast = twin.compute_dtype and parameter.dim() > 1 and parameter.dtype == torch.float32
            dtype = twin.compute_dtype if is_cast and parameter not in not_cast else parameter.dtype
            self._set(name, placement.whole(parameter, dtype))
        try:
            yield
        finally:
            for name, parameter in empty.items():
                self._set(name, parameter)

    def _set(self, name: str, values: Any) -> None:
        path, _, own = name.rpartition(".")
        setattr(self._twin.get_submodule(path), own, nn.Parameter(values, requires_grad=False))


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}
