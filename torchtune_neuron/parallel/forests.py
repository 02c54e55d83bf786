"""Moves a forest to the device, with what its attention and recurrent layers need there."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torchtune_neuron.forest import Forest
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.recurrent.paths import Paths
from torchtune_neuron.parallel.placement import Placement


def forest_on_device(
    on_host: Sequence[Forest],
    placement: Placement,
    models: Sequence[Architecture],
    dtype: torch.dtype,
    flash_calls: int | None = None,
) -> Forest:
    """Returns a forest that each of `models` can run, computing in `dtype`.

    `on_host` has one forest for each of the placement's data ranks. With `flash_calls`, attention runs as that many
    calls of the backend's flash kernel.
    """
    backend, forest = placement.backend, placement.to_device(on_host)
    paths = Paths(on_host[0].positions, backend.device) if any(model.is_recurrent for model in models) else None
    if not any(attention.sees_ahead for model in models for attention in model.attentions):
        forest = replace(forest, span_start=None)  # so that no kernel prepares masks for it
    if flash_calls:
        attention = backend.flash_attention(on_host[0], flash_calls, *models)
    else:
        attention = backend.attention(forest, dtype, *models)
    return replace(forest, attention=attention, paths=paths)
