"""The plain kernels: torch's own operators, with nothing compiled. Any backend can fall back to them."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from torchtune_neuron.backends.backend import Backend


class _PlainKernels(Backend):
    """Undoes every choice of a kernel that a backend makes. A new kind of choice must be listed here."""

    is_plain = True
    compiles_by_default = has_static_flash = False
    attention, kernels = Backend.attention, Backend.kernels
    tuned_classes, vocabulary = Backend.tuned_classes, Backend.vocabulary
    step_attention, graph_recorder = Backend.step_attention, Backend.graph_recorder

    def has_tuned_kernels(self, *, is_compiled: bool) -> bool:
        return False

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def compile_half(self, function: Callable[..., Tensor], *, trains: bool) -> Callable[..., Tensor]:
        return function

    def compile_by_rows(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


def use_plain_kernels(backend: Backend) -> None:
    if not backend.is_plain:
        backend.__class__ = _plain_class(type(backend))


def with_plain_kernels(backend: Backend) -> Backend:
    """Returns a backend for the same device that uses the plain kernels."""
    use_plain_kernels(plain := copy.copy(backend))
    return plain


@cache
def _plain_class(kind: type) -> type:
    return type(f"Plain{kind.__name__}", (_PlainKernels, kind), {})
