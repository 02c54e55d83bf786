"""Samples from a model that is being trained. No second engine holds weights, so nothing needs syncing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchtune_neuron.engine.assembly import assemble
from torchtune_neuron.engine.runtime import Runtime
from torchtune_neuron.generation.decoding import Request, SamplingModel
from torchtune_neuron.generation.loading import stop_tokens
from torchtune_neuron.generation.sampler import Completion, Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.modules import TransformerDecoder

_SPARE_BYTES = 1 << 27  # for the caches, where the plan has none: less than a pass frees


class TrainedSampler:
    """Runs a twin of the model that is neither sharded nor compiled, and that borrows its weights for a while."""

    def __init__(self, runtime: Runtime, model: TransformerDecoder) -> None:
        job, backend = runtime.job, runtime.backend
        self._runtime, self._model = runtime, model
        self._twin = assemble(job.base, runtime.config, runtime.plan, runtime.lora_spec, job.selection).eval()
        backend.tune(self._twin, backend.tuned_classes(is_compiled=False))
        self.stop_tokens = stop_tokens(job.base.files.folder if job.base.files else None, job.chat_format)

    @property
    def is_twin(self) -> bool:
        """Whether the model is still as it was assembled. A recipe may have changed it since."""
        self._runtime.placement.reshard(self._model)
        twin, model = ({name: each.shape for name, each in x.named_parameters()} for x in (self._twin, self._model))
        return twin == model

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Every process gives all requests and gets all completions. Each decodes its share without the others."""
        group = self._runtime.group
        own = [request._replace(sampling=sampling) for request in requests[group.rank :: group.size]]
        with self.open() as sampler:
            shares = group.gather(sampler.complete(own))
        return [shares[index % group.size][index // group.size] for index in range(len(requests))]

    @contextmanager
    def open(self) -> Iterator[Sampler]:
        """This process's sampler, with the weights as they are now. All processes must enter, to gather the weights."""
        runtime, tokenizer = self._runtime, self._runtime.job.chat_format.tokenizer
        model = SamplingModel(self._twin, runtime.backend, self.stop_tokens, tokenizer.vocab_size, tokenizer.decode)
        with self._borrowed_weights():
            yield Sampler(model, runtime.plan.memory.cache or _SPARE_BYTES, runtime.plan.packer.tokens_per_pass)

    @contextmanager
    def _borrowed_weights(self) -> Iterator[None]:
        placement, twin = self._runtime.placement, self._twin
        placement.reshard(self._model)
        empty = dict(twin.named_parameters())
        for name, parameter in self._model.named_parameters():
            # Cast once, and not for every token.
            is_cast = twin.compute_dtype and parameter.dim() > 1 and parameter.dtype == torch.float32
            self._set(name, placement.whole(parameter, twin.compute_dtype if is_cast else parameter.dtype))
        try:
            yield
        finally:
            for name, parameter in empty.items():
                self._set(name, parameter)

    def _set(self, name: str, values: Any) -> None:
        path, _, own = name.rpartition(".")
        setattr(self._twin.get_submodule(path), own, nn.Parameter(values, requires_grad=False))
