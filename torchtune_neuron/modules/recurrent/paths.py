"""How recurrent layers run over a forest: every slot goes on from its parent's state."""

from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from torchtune_neuron.forest.slots import parents_of
from torchtune_neuron.modules.recurrent.chunks import CHUNK, cut_into_chunks
from torchtune_neuron.utils import transfers


class Chunks(NamedTuple):
    """A `Cut` on its device."""

    slots: Tensor
    ends: Tensor
    place_of: Tensor
    entries: tuple[Tensor, ...]  # of each level, as places in the level before


class Rule(Protocol):
    """How a recurrent state takes in a token. Inputs and outputs are [slots, heads, ...], and heads are independent."""

    def __call__(self, chunks: Chunks, *inputs: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        """Returns each slot's output. Given `exits=`, a tensor of slots, it also returns the states at those."""

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        """Advances each row of `state` in place by one token, and returns the outputs."""


class Paths:
    """A recurrent mixer reaches earlier tokens through `convolve` and `scan` only.

    Generation and context parallelism pass it other objects with these two methods. Their argument `layer` is the
    module under which generation keeps the state, so each call in a forward pass needs its own.
    """

    def __init__(self, positions: Tensor, device: torch.device, size: int = CHUNK) -> None:
        """`positions` are a forest's. It is read on the host, so from there no one waits for the device."""
        depths = positions.cpu().flatten().numpy()
        parents = parents_of(depths)
        cut = cut_into_chunks(depths, parents, size)

        def moved(array: np.ndarray) -> Tensor:
            return transfers.to_device(torch.from_numpy(array), device)

        # One more row stands above the roots, and above itself.
        self.parents = moved(np.r_[parents, -1] % (len(parents) + 1))
        # An entry is counted from the start of the level before its own.
        firsts = np.repeat([0, 0, *accumulate(cut.levels[:-1])][:-1], cut.levels)
        entries = moved(cut.entries - firsts * size).split(cut.levels)
        self.chunks = Chunks(moved(cut.slots), moved(cut.ends), moved(cut.place_of), entries)

    def convolve(self, x: Tensor, weight: Tensor, layer: nn.Module) -> Tensor:
        """Convolves each channel of `x`, [b, n, channels], along its ancestors. `weight` is [taps, channels]."""
        rows = nn.functional.pad(x.flatten(0, 1), (0, 0, 0, 1))
        first, *later = weight.unbind()
        total = rows * first
        for tap in later:
            total = torch.addcmul(nn.functional.embedding(self.parents, total), rows, tap)
        return total[:-1].view(x.shape)

    def scan(self, rule: Rule, layer: nn.Module, *inputs: Any) -> Tensor:
        """Runs `rule` along every path from a root. Each input has a row for each slot."""
        return rule(self.chunks, *inputs)[0]
