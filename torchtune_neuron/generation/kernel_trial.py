"""What is compared before a saved model generates or scores: a forward pass over its probe."""

from functools import partial

import torch
from torch import Tensor

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.building import build_model
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.generation.forests import host_forest, to_device
from torchtune_neuron.kernel_check.comparison import Trial, condensed
from torchtune_neuron.kernel_check.probe import fill_probe, probe_architecture, probe_samples, with_probe_span
from torchtune_neuron.modules import TargetLogits

_MEMORY = 4 << 30  # no kernel is compiled for the vocabulary or an MLP's width here, so the probe can be small


def forward_trial(source: ModelSource, dtype: torch.dtype, compute_dtype: torch.dtype | None) -> Trial:
    probe = source.resembling(probe_architecture(source.architecture, _MEMORY))
    return Trial(partial(_forward, probe, dtype, compute_dtype), dtype)


@torch.no_grad()
def _forward(
    probe: ModelSource, dtype: torch.dtype, compute_dtype: torch.dtype | None, backend: Backend, in_fp32: bool
) -> dict[str, Tensor]:
    model, architecture = build_model(probe, dtype, compute_dtype, frozen=True).eval(), probe.architecture
    backend.allocate(model)
    model.tie_weights()
    fill_probe(model)
    if in_fp32:
        model.float().compute_dtype = None
    backend.tune(model, backend.tuned_classes(is_compiled=False))
    on_host = with_probe_span(host_forest(probe_samples(architecture, architecture.max_seq_len), backend))
    forest = to_device(on_host, model, backend)
    outputs = condensed(model(forest, TargetLogits.log_probs if architecture.head.writes_text else TargetLogits.scores))
    return {"the model's outputs": outputs - outputs.mean()}
