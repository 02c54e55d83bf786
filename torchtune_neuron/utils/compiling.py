"""torch.compile, for functions that meet many shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOST_PROGRAMS = 128  # for one function. Past its own limit of 8, torch would go on without compiling.


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    program = torch.compile(function, **options)

    def call(*arguments: Any, **named: Any) -> Any:
        # Each thread has its own limit, and a GPU recomputes activations in autograd's.
        if torch._dynamo.config.recompile_limit < _MOST_PROGRAMS:
            torch._dynamo.config.recompile_limit = _MOST_PROGRAMS
        return program(*arguments, **named)

    return call


def vary(tensor: Tensor, *dims: int) -> Tensor:
    """Marks dimensions whose size differs between calls, so that the first program is made for any size."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor
