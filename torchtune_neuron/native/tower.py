"""The kernels of a frozen vision tower, which have no backward. They are in tower.h."""

import torch
from torch import Tensor

from torchtune_neuron.native.layers import Activation
from torchtune_neuron.native.library import run, with_contiguous_rows


def full_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention without a mask, in fp32. The arguments and the result are [groups, patches, heads, head_dim]."""
    run("full_attention", *map(with_contiguous_rows, (q, k, v)), out := q.new_empty(q.shape), scale)
    return out


def has_faster_attention(dtype: torch.dtype) -> bool:
    """Whether torch's own attention should be kept: with AMX, it multiplies bf16 many times faster than fp32."""
    return dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Applies an activation to a matrix, in place."""
    run("activate", x, *activation)
    return x
