"""llama.cpp's q8_0 format: blocks of 32 weights, each an fp16 scale and an int8 for each weight."""

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.checkpoint.rounding import Noise, nearest_is_biased, to_integers
from torchtune_neuron.modules.formats.grids import GRIDS

_BLOCK, _LARGEST_CODE = 32, 127
_SAMPLE = 1 << 18  # elements


def needs_stochastic_rounding(rows: Tensor) -> bool:
    """Whether llama.cpp's rounding would lose a small update to this matrix, as it does for a 4-bit or 8-bit base.

    Other weights keep their update, and stochastic rounding would only double their squared error.
    """
    sample = rows[:: max(1, rows.numel() // _SAMPLE)]
    if GRIDS["q8_0"].holds(sample):  # it was trained on this grid
        return False
    blocks = sample.reshape(-1, _BLOCK).abs()
    largest = blocks.amax(1, keepdim=True)
    return nearest_is_biased((blocks / largest * _LARGEST_CODE)[blocks < largest])


def quantize_stochastically(rows: Tensor, seed: int, name: str, first_row: int) -> np.ndarray:
    """Returns the q8_0 bytes of these rows of the matrix `name`."""
    blocks = rows.unflatten(1, (-1, _BLOCK))
    exact = blocks.abs().amax(2, keepdim=True) / _LARGEST_CODE
    scales = exact.half()
    scales.view(torch.int16).add_(scales < exact)  # round up, so that the largest weight can be rounded either way
    noise = Noise(seed, name, rows.shape, (slice(first_row, None),)).of_rows(slice(None)).view(blocks.shape)
    codes = to_integers(blocks / scales.float().clamp(min=1e-30), noise).clamp_(-_LARGEST_CODE, _LARGEST_CODE)
    return torch.cat([scales.view(torch.uint8), codes.to(torch.int8).view(torch.uint8)], 2).flatten(1).numpy()
