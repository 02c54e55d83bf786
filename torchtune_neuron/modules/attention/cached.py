"""Attention for generation, in three parts under one softmax (after Hydragen, Juravsky et al. 2024).

The prefix that all prompts share is kept once, the rest of a prompt once for its group, and each sequence keeps only
what it has generated. All queries that read a part meet it in one product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.attention.layer import Attend, Attention
from torchtune_neuron.modules.layer_specs import AttentionSpec
from torchtune_neuron.modules.linear import local
from torchtune_neuron.modules.target_logits import soft_cap


class _Stored(NamedTuple):
    """One layer's keys and values. The first dimension of each tells the two apart."""

    common: Tensor  # [2, kv heads, length, head_dim]
    prompts: Tensor  # [2, groups, kv heads, length, head_dim]
    own: Tensor  # [2, rows, kv heads, length, head_dim]


class KVCache:
    def __init__(
        self, model: Architecture, like: Tensor, groups: int, rows: int, lengths: tuple[int, int, int]
    ) -> None:
        """`lengths` are those of the three parts. `like` gives the dtype and the device."""
        self.layers: dict[int, _Stored] = {}
        for index, spec in enumerate(layer.mixer for layer in model.layers):
            if isinstance(spec, AttentionSpec) and spec.kv_source is None:
                parts = zip(((), (groups,), (rows,)), lengths, strict=True)
                zeros = (like.new_zeros(2, *count, spec.num_kv_heads, length, spec.head_dim) for count, length in parts)
                self.layers[index] = _Stored(*zeros)

    def grow(self, length: int) -> None:
        """Makes room for each sequence to generate this many tokens."""
        for index, stored in self.layers.items():
            own = torch.nn.functional.pad(stored.own, (0, 0, 0, length - stored.own.shape[3]))
            self.layers[index] = stored._replace(own=own)

    def move(self, part: str, source: int, target: int, length: int) -> None:
        for stored in self.layers.values():
            getattr(stored, part)[:, target, :, :length] = getattr(stored, part)[:, source, :, :length]


class RecordingAttention:
    """Runs a forest of prompts, and keeps their keys and values as those of the groups from `first` on."""

    def __init__(self, attend: Attend, cache: KVCache, first: int, common: Tensor, slots: Tensor) -> None:
        """`common`, [length], and `slots`, [prompts, length], say where each part lies in the forest."""
        self._attend, self._cache, self._first, self._common, self._slots = attend, cache, first, common, slots

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention) -> Tensor:
        if stored := self._cache.layers.get(layer.index):
            both, (count, length) = torch.cat([k, v]), self._slots.shape
            stored.common.copy_(both[:, :, self._common])
            stored.prompts[:, self._first : self._first + count, :, :length] = both[:, :, self._slots].transpose(1, 2)
        return self._attend(q, k, v, layer)


class Seating(NamedTuple):
    """Where the cache's first rows stand. A cell is a group's number times its size, plus a member's number."""

    cell_of: Tensor  # [rows]
    row_at: Tensor  # [groups, size]; any row, where a cell is empty
    prompt_lengths: Tensor  # [rows] without the common part
    longest_prompt: int
    longest_own: int


class SteppingAttention:
    """Attention for one new token in each of the cache's first rows, which hold `counts` generated tokens so far."""

    def __init__(self, cache: KVCache, seating: Seating, counts: Tensor) -> None:
        self._cache, self._seating, self._counts = cache, seating, counts
        self._rows = torch.arange(len(counts), device=counts.device)
        self._hidden: dict[int | None, Tensor] = {}  # by window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: Attention) -> Tensor:
        seating, kv_source = self._seating, layer.spec.kv_source
        stored = self._cache.layers[layer.index if kv_source is None else kv_source]
        if kv_source is None:
            stored.own[:, self._rows, :, self._counts] = torch.cat([k, v]).permute(2, 0, 1, 3)
        parts = (
            stored.common,
            stored.prompts[:, : len(seating.row_at), :, : seating.longest_prompt],
            stored.own[:, : len(self._rows), :, : seating.longest_own],
        )
        queries = (q[0].transpose(0, 1) * layer.scale).unflatten(1, (k.shape[1], -1))  # [rows, kv heads, group, dim]
        scores = torch.cat([self._product(queries, part[0].mT, n) for n, part in enumerate(parts)], -1)
        scores = soft_cap(scores, layer.cap).masked_fill_(self._mask(layer.window, parts[0].shape[2]), -torch.inf)
        probs = scores.softmax(-1).to(q.dtype).split([part.shape[-2] for part in parts], -1)
        common, prompt, own = (self._product(probs[n], part[1], n) for n, part in enumerate(parts))
        mixed = own.add_(prompt).add_(common)
        if layer.sinks is not None:
            sinks = local(layer.sinks).view(k.shape[1], -1, 1)
            mixed.mul_((scores.float().logsumexp(-1, keepdim=True) - sinks).sigmoid())
        return mixed.flatten(1, 2).transpose(0, 1)[None]

    def _product(self, x: Tensor, matrices: Tensor, part: int) -> Tensor:
        """Multiplies `x`, [rows, kv heads, group, size], by each row's matrices in one of the three parts."""
        if part == 0:
            return (x.transpose(0, 1).flatten(1, 2) @ matrices).unflatten(1, (len(x), x.shape[2])).transpose(0, 1)
        if part == 2:
            return x @ matrices
        row_at = self._seating.row_at
        by_group = x.index_select(0, row_at.flatten()).unflatten(0, row_at.shape).transpose(1, 2).flatten(2, 3)
        by_cell = (by_group @ matrices).unflatten(2, (row_at.shape[1], x.shape[2])).transpose(1, 2).flatten(0, 1)
        return by_cell.index_select(0, self._seating.cell_of)

    def _mask(self, window: int | None, common: int) -> Tensor:
        """The keys that each row does not see, [rows, 1, 1, keys]."""
        if window not in self._hidden:
            seating, counts = self._seating, self._counts[:, None]
            lengths = seating.prompt_lengths[:, None]
            prompt = torch.arange(-common, seating.longest_prompt, device=counts.device)
            own = torch.arange(seating.longest_own, device=counts.device)
            ages = torch.cat([torch.where(prompt < lengths, lengths + counts - prompt, -1), counts - own], 1)
            self._hidden[window] = ((ages < 0) | (ages >= window) if window else ages < 0)[:, None, None]
        return self._hidden[window]
