"""torch.compile, for functions that are called with many shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

PLAIN_KERNELS = "TORCHTUNE_NEURON_PLAIN_KERNELS"  # if this variable is 1, no tuned kernel is compiled or tried

_MOST_PROGRAMS = 128  # per function. After its default limit of 8 recompilations, torch falls back to eager mode.


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    program = torch.compile(function, **options)

    def call(*arguments: Any, **named: Any) -> Any:
        # The limit is per thread, and on a GPU activations are recomputed in autograd's thread, so check every call.
        if torch._dynamo.config.recompile_limit < _MOST_PROGRAMS:
            torch._dynamo.config.recompile_limit = _MOST_PROGRAMS
        return program(*arguments, **named)

    return call


def vary(tensor: Tensor, *dims: int) -> Tensor:
    """Marks dimensions whose size varies between calls, so that the first compilation already handles any size."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor
