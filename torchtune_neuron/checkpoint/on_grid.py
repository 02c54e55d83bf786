"""Which grid each stored tensor of a quantization-aware model lies on."""

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.reading import Read
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.models.names import EMBEDDING, HEAD, LAYER_EMBEDDING
from torchtune_neuron.modules.formats.grids import BLOCK, EMBEDDING_GRID, GRIDS, Grid, Rounding

# The dtype of such a model's files. A scale has 11 significant bits and a code adds more, so 16 bits are too few.
STORED_DTYPE = torch.float32
_ROWS_TESTED = 16


def grid_of(base: ModelSource, name: str, rounding: Rounding) -> Grid | None:
    if name in base.linear_layers:
        return rounding.grid
    return EMBEDDING_GRID if name in (EMBEDDING, HEAD, LAYER_EMBEDDING) else None


def on_grid(base: ModelSource, name: str, values: Tensor, rounding: Rounding) -> Tensor:
    """Returns the values that the model computes with, for some whole blocks of a trained tensor."""
    grid = grid_of(base, name, rounding)
    return grid.rounded(values.to(rounding.dtype)) if grid else values.to(STORED_DTYPE)


def trained_grid(base: ModelSource, read: Read) -> Grid | None:
    """Returns the coarsest grid that a model's weights already lie on, judging by the first rows of its layers."""
    names = [name for name in base.linear_layers if base.shapes[name][1] % BLOCK == 0]
    rows = (slice(0, _ROWS_TESTED),)
    return next(
        (grid for grid in GRIDS.values() if names and all(grid.holds(read(name, rows)) for name in names)), None
    )
