"""Starting values for weights that no file provides: those of a new output head, or of a model trained from scratch."""

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.weight_map import WeightMap
from torchtune_neuron.modules import Architecture, TransformerDecoder
from torchtune_neuron.utils.seeds import derive_seed


def declared_constants(model: TransformerDecoder, weight_map: WeightMap) -> dict[str, float]:
    """Returns the starting values that modules declare in their `initial` attribute, by stored tensor name."""
    declared = ((path, getattr(module, "initial", {})) for path, module in model.named_modules())
    values = {f"{path}.{name}": value for path, initial in declared for name, value in initial.items()}
    return {piece.name: value for name, value in values.items() for piece in weight_map.pieces.get(name, ())}


def initial_weight(
    name: str, shape: tuple[int, ...], architecture: Architecture, constants: dict[str, float], seed: int
) -> Tensor:
    """Initializes a whole tensor from the seed and its name, so that every parallel layout starts the same."""
    if name in constants:
        return torch.full(shape, constants[name])
    if len(shape) == 1:
        return torch.full(shape, 1 - architecture.norm_offset if name.endswith("norm.weight") else 0.0)
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    return torch.empty(shape).normal_(std=architecture.init_std, generator=generator)
