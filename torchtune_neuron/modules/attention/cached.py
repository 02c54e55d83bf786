"""Attention for generation, over a KV cache in three parts with one softmax (after Hydragen, Juravsky et al. 2024).

The prefix that all prompts share is cached once, the rest of a prompt once for its group, and each sequence's generated
tokens in its own row. All the queries that read the same cached keys do so in one matmul.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.cache_size import CacheShape
from torchtune_neuron.modules.linear import local
from torchtune_neuron.modules.mixer import Attend, AttendingMixer
from torchtune_neuron.modules.target_logits import soft_cap


class _Stored(NamedTuple):
    """One layer's cache. `tensors`, `heads` and `width` are those of its spec's `cache_entry`."""

    common: Tensor  # [tensors, heads, length, width]
    prompts: Tensor  # [tensors, groups, heads, length, width]
    own: Tensor  # [tensors, rows, heads, length, width]


class KVCache:
    def __init__(self, model: Architecture, like: Tensor, shape: CacheShape) -> None:
        """The cache takes its dtype and device from `like`."""
        self.shape = shape
        self.layers: dict[int, _Stored] = {}
        for index, spec in enumerate(layer.attention for layer in model.layers):
            if spec and spec.kv_source is None:
                tensors, heads, width = spec.cache_entry
                parts = ((), shape.common), ((shape.groups,), shape.prompt), ((shape.rows,), shape.own)
                zeros = (like.new_zeros(tensors, *count, heads, length, width) for count, length in parts)
                self.layers[index] = _Stored(*zeros)

    def resize(self, shape: CacheShape) -> None:
        """Changes the shape, keeping the first groups and rows.

        If the common prefix gets shorter, its end is copied to every prompt.
        """
        old, self.shape = self.shape, shape
        for index, (common, prompts, own) in self.layers.items():
            if shape.common < old.common:
                end = common[:, None, :, shape.common :].expand(-1, old.groups, -1, -1, -1)
                common, prompts = common[:, :, : shape.common].clone(), torch.cat([end, prompts], 3)
            self.layers[index] = _Stored(
                common, _resized(prompts, shape.groups, shape.prompt), _resized(own, shape.rows, shape.own)
            )

    def move(self, part: str, sources: Tensor, targets: Tensor, length: int) -> None:
        """Copies the first `length` tokens from some groups or rows to others. Sources and targets may overlap."""
        for stored in self.layers.values():
            used = getattr(stored, part)[:, :, :, :length]
            used.index_copy_(1, targets, used.index_select(1, sources))


def _resized(part: Tensor, count: int, length: int) -> Tensor:
    if (count, length) == (part.shape[1], part.shape[3]):
        return part
    return torch.nn.functional.pad(part, (0, 0, 0, length - part.shape[3], 0, 0, 0, count - part.shape[1]))


class RecordingAttention:
    """Attention for prefill.

    It runs a forest of prompts, and caches their keys and values in the groups from `first` on.
    """

    def __init__(self, attend: Attend, cache: KVCache, first: int, common: Tensor, slots: Tensor) -> None:
        """`common`, [length], and `slots`, [prompts, length], are the slots of the common prefix and of each prompt."""
        self._attend, self._cache, self._first, self._common, self._slots = attend, cache, first, common, slots

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        if stored := self._cache.layers.get(layer.index):
            new, (count, length) = layer.to_cache(k, v), self._slots.shape
            stored.common.copy_(new[:, :, self._common])
            stored.prompts[:, self._first : self._first + count, :, :length] = new[:, :, self._slots].transpose(1, 2)
        return self._attend(q, k, v, layer)


class RowIndex(NamedTuple):
    """Maps the cache's first rows to their groups. A cell's number is `group * size + member`."""

    cell_of: Tensor  # [rows]
    row_at: Tensor  # [groups, size]; an empty cell points to an arbitrary row
    prompt_lengths: Tensor  # [rows] without the common prefix
    longest_prompt: int
    longest_own: int


class SteppingAttention:
    """Attention for one new token in each of the cache's first rows.

    `counts` is how many tokens each row has cached.
    """

    def __init__(self, cache: KVCache, index: RowIndex, counts: Tensor) -> None:
        self._cache, self._index, self._counts = cache, index, counts
        self._rows = torch.arange(len(counts), device=counts.device)
        self._masks: dict[int | None, Tensor] = {}  # by window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        index, stored = self._index, _with_new_tokens(self._cache, layer, k, v, self._rows, self._counts)
        if layer.window not in self._masks:
            lengths = self._cache.shape.common, index.longest_prompt, index.longest_own
            mask = _mask(layer.window, lengths, index.prompt_lengths[:, None], self._counts[:, None])
            self._masks[layer.window] = mask[:, None, None]
        parts = [
            (stored.common, _matmul_shared),
            (stored.prompts[:, : len(index.row_at), :, : index.longest_prompt], self._matmul_by_group),
            (stored.own[:, : len(self._rows), :, : index.longest_own], torch.matmul),
        ]
        queries = (q[0].transpose(0, 1) * layer.scale).unflatten(1, (k.shape[1], -1))
        return _attention(queries, parts, self._masks[layer.window], layer).flatten(1, 2).transpose(0, 1)[None]

    def _matmul_by_group(self, x: Tensor, matrices: Tensor) -> Tensor:
        row_at = self._index.row_at
        by_group = x.index_select(0, row_at.flatten()).unflatten(0, row_at.shape).transpose(1, 2).flatten(2, 3)
        by_cell = (by_group @ matrices).unflatten(2, (row_at.shape[1], x.shape[2])).transpose(1, 2).flatten(0, 1)
        return by_cell.index_select(0, self._index.cell_of)


class Extension(NamedTuple):
    """Maps the slots of a pass to the cache rows that they extend."""

    rows: Tensor  # [r] in the cache
    groups: Tensor  # [r]
    prompt_lengths: Tensor  # [r] without the common prefix
    counts: Tensor  # [r] how many tokens each row has cached after its prompt
    slot_at: Tensor  # [r, most new tokens]; arbitrary after a row's last new token
    row_of: Tensor  # [slots] an index into `rows`
    offset_of: Tensor  # [slots] the index among the row's new tokens
    longest_prompt: int
    longest_own: int  # with the new tokens


class ExtendingAttention:
    """Attention for several new tokens in each of some rows, such as a tool's result."""

    def __init__(self, cache: KVCache, extension: Extension) -> None:
        self._cache, self._new = cache, extension
        self._places = extension.rows[extension.row_of], extension.counts[extension.row_of] + extension.offset_of
        self._masks: dict[int | None, Tensor] = {}  # by window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        new, stored = self._new, _with_new_tokens(self._cache, layer, k, v, *self._places)
        width, kv_heads = new.slot_at.shape[1], k.shape[1]
        if layer.window not in self._masks:
            lengths = self._cache.shape.common, new.longest_prompt, new.longest_own
            counts = new.counts[:, None] + torch.arange(width, device=q.device)
            mask = _mask(layer.window, lengths, new.prompt_lengths[:, None, None], counts[..., None])
            self._masks[layer.window] = mask[:, None]
        parts = [
            (stored.common, _matmul_shared),
            (stored.prompts[:, :, :, : new.longest_prompt].index_select(1, new.groups), torch.matmul),
            (stored.own[:, :, :, : new.longest_own].index_select(1, new.rows), torch.matmul),
        ]
        queries = (q[0] * layer.scale)[:, new.slot_at].transpose(0, 1).unflatten(1, (kv_heads, -1)).flatten(2, 3)
        mask = self._masks[layer.window].repeat(1, 1, q.shape[1] // kv_heads, 1)
        mixed = _attention(queries, parts, mask, layer).unflatten(2, (-1, width)).flatten(1, 2)
        return mixed[new.row_of, :, new.offset_of].transpose(0, 1)[None]


def _with_new_tokens(
    cache: KVCache, layer: AttendingMixer, k: Tensor, v: Tensor, rows: Tensor, places: Tensor
) -> _Stored:
    """Returns the cache that a layer reads.

    Unless it shares another layer's, the new tokens are first written to it.
    """
    if layer.spec.kv_source is not None:
        return cache.layers[layer.spec.kv_source]
    stored = cache.layers[layer.index]
    stored.own[:, rows, :, places] = layer.to_cache(k, v).permute(2, 0, 1, 3)
    return stored


def _attention(queries: Tensor, parts: list[Any], mask: Tensor, layer: AttendingMixer) -> Tensor:
    """Computes attention over the parts of the cache, with one softmax.

    `queries` are already scaled, with shape [rows, kv heads, query heads per kv head * tokens, head_dim]. The result
    has the same shape. Each part is a cached tensor, paired with the function that multiplies each row by its own
    matrices.
    """
    parts = [(layer.from_cache(part), matmul) for part, matmul in parts if part.shape[-2]]
    scores = [matmul(queries, keys.mT) for (keys, _), matmul in parts]
    joined = soft_cap(torch.cat(scores, -1), layer.cap).masked_fill_(mask, -torch.inf)
    lengths = [score.shape[-1] for score in scores]
    del scores
    probs = joined.softmax(-1).to(queries.dtype).split(lengths, -1)
    *others, mixed = (matmul(p, values) for p, ((_, values), matmul) in zip(probs, parts, strict=True))
    for other in reversed(others):
        mixed.add_(other)
    if layer.sinks is not None:
        sinks = local(layer.sinks).view(queries.shape[1], -1, 1)
        if sinks.shape[1] < queries.shape[2]:
            sinks = sinks.repeat_interleave(queries.shape[2] // sinks.shape[1], 1)
        mixed.mul_((joined.float().logsumexp(-1, keepdim=True) - sinks).sigmoid())
    return mixed


def _matmul_shared(x: Tensor, matrices: Tensor) -> Tensor:
    return (x.transpose(0, 1).flatten(1, 2) @ matrices).unflatten(1, (len(x), x.shape[2])).transpose(0, 1)


def _mask(window: int | None, lengths: tuple[int, int, int], prompt_lengths: Tensor, counts: Tensor) -> Tensor:
    """Returns a mask that is true for the keys that a query must not see.

    `counts` are the queries' positions after their prompts.
    """
    prompt = torch.arange(-lengths[0], lengths[1], device=counts.device)
    own = torch.arange(lengths[2], device=counts.device)
    ages = torch.cat([torch.where(prompt < prompt_lengths, prompt_lengths + counts - prompt, -1), counts - own], -1)
    return (ages < 0) | (ages >= window) if window else ages < 0
