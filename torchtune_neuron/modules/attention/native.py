"""Attention on a CPU, by the flash kernel in native/attention.h."""

import torch
from torch import Tensor

from torchtune_neuron.modules.attention.layer import AttendingMixer
from torchtune_neuron.modules.linear import local
from torchtune_neuron.native.attention import Attend, VisibleKeys


class NativeForestAttention:
    """Attention over a forest, whose rows are laid end to end. It computes in fp32, whatever the dtype."""

    def __init__(self, positions: Tensor, subtree_end: Tensor) -> None:
        firsts = torch.arange(len(positions))[:, None] * positions.shape[1]
        self._positions, self._subtree_end = positions.flatten().numpy(), (subtree_end + firsts).flatten().numpy()
        self._keys: dict[int | None, VisibleKeys] = {}  # by window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        # As a decorator, `disable` would import the compiler into every run.
        return (torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend)(q, k, v, layer)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        if layer.window not in self._keys:
            self._keys[layer.window] = VisibleKeys(self._positions, self._subtree_end, layer.window)
        rows, (q, k, v) = len(q), (heads.transpose(1, 2).flatten(0, 1) for heads in (q, k, v))
        sinks = None if layer.sinks is None else local(layer.sinks).float()
        mixed = Attend.apply(q, k, v, sinks, self._keys[layer.window], layer.scale, layer.cap or 0)
        return mixed.unflatten(0, (rows, -1)).transpose(1, 2)
