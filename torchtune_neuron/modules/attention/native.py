"""Attention on a CPU, by the flash kernel in native/attention.h."""

import torch
from torch import Tensor

from torchtune_neuron.forest.slots import end_to_end
from torchtune_neuron.modules.attention.layer import AttendingMixer
from torchtune_neuron.modules.linear import local
from torchtune_neuron.native.attention import Attend, VisibleKeys


class NativeForestAttention:
    """Attention over a forest, whose rows are laid end to end. It computes in fp32, whatever the dtype."""

    def __init__(self, positions: Tensor, subtree_end: Tensor, span_start: Tensor | None = None) -> None:
        self._positions, self._subtree_end = positions.flatten().numpy(), end_to_end(subtree_end).numpy()
        self._span_start = None if span_start is None else end_to_end(span_start).numpy()
        self._keys: dict[tuple[int | None, bool], VisibleKeys] = {}  # by window and seeing ahead

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        # As a decorator, `disable` would import the compiler into every run.
        return (torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend)(q, k, v, layer)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        kind, span_start = (layer.window, layer.sees_ahead), self._span_start if layer.sees_ahead else None
        if kind not in self._keys:
            self._keys[kind] = VisibleKeys(self._positions, self._subtree_end, layer.window, span_start)
        rows, (q, k, v) = len(q), (heads.transpose(1, 2).flatten(0, 1) for heads in (q, k, v))
        sinks = None if layer.sinks is None else local(layer.sinks).float()
        mixed = Attend.apply(q, k, v, sinks, self._keys[kind], layer.scale, layer.cap or 0)
        return mixed.unflatten(0, (rows, -1)).transpose(1, 2)
