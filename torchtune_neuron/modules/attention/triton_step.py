"""The attention of a decoding step as a Triton kernel, which stores the new token and reads only the keys it sees.

A program takes one row and one KV head. The lengths are read on the GPU, so a CUDA graph serves every token. With few
rows, several programs share a row's keys, and a second kernel merges their results (Dao et al. 2023, Flash-Decoding).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_neuron.modules.attention.cached import Visible, plain_step_attention
from torchtune_neuron.modules.attention.kv_cache import LayerCache
from torchtune_neuron.modules.linear import local
from torchtune_neuron.modules.mixer import AttendingMixer

_PROGRAMS = 128  # about as many as a large GPU has processors
_FEWEST_KEYS_TO_SPLIT, _MOST_SPLITS = 256, 32
_SMALLEST_TILE, _LARGEST_TILE = 16, 64  # `tl.dot` takes no smaller one
_TILE_BYTES = 16 << 10  # of keys. Two tiles each of keys and values then fit any GPU that has bf16.


def triton_step_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stored: LayerCache,
    visible: Visible,
    layer: AttendingMixer,
    splits: int | None = None,
) -> Tensor:
    """Computes `plain_step_attention`, with scores in fp32. `splits` programs share each row's keys."""
    if not layer.caches_keys_and_values:
        return plain_step_attention(q, k, v, stored, visible, layer)
    (rows, heads, head_dim), kv_heads, lengths = q.shape, k.shape[1], [part.shape[-2] for part in stored]
    splits = splits or max(1, min(_PROGRAMS // (rows * kv_heads), sum(lengths) // _FEWEST_KEYS_TO_SPLIT, _MOST_SPLITS))
    width = max(_SMALLEST_TILE, triton.next_power_of_2(head_dim))
    tile = max(_SMALLEST_TILE, min(_LARGEST_TILE, _TILE_BYTES // (width * q.itemsize)))
    is_pipelined = q.itemsize == 2 and (not q.is_cuda or torch.cuda.get_device_capability(q.device)[0] >= 8)
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    out = q.new_empty(q.shape)
    shares = out if splits == 1 else q.new_empty(rows, heads, splits, head_dim, dtype=torch.float32)
    log_sums = q.new_empty(rows, heads, splits, dtype=torch.float32) if splits > 1 else None
    _attend_to_cache[rows, kv_heads, splits](
        *(q, k, v, shares, log_sums, *stored, visible.spans.contiguous(), visible.index.cell_of, local(layer.sinks)),
        *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2], *lengths),
        *(stored.prompts.shape[1], stored.own.shape[1], visible.index.row_at.shape[1], layer.scale),
        *(layer.cap or 0.0, layer.spec.kv_source is None, heads // kv_heads, head_dim),
        *(max(_SMALLEST_TILE, triton.next_power_of_2(heads // kv_heads)), width, tile),
        num_warps=4,
        num_stages=3 if is_pipelined else 1,
    )
    if splits > 1:
        _merge_splits[(rows * heads,)](shares, log_sums, out, splits, head_dim, _MOST_SPLITS, width)
    return out


@triton.jit(do_not_specialize=["common_length", "prompt_length", "own_length", "groups", "cache_rows", "group_size"])
def _attend_to_cache(  # type: ignore[no-untyped-def]
    q, k, v, out, log_sums, common, prompts, own, spans, cells, sinks,
    q_row, q_head, k_row, k_head, v_row, v_head, common_length, prompt_length, own_length,
    groups, cache_rows, group_size, scale,
    CAP: tl.constexpr, STORES: tl.constexpr, QUERIES: tl.constexpr, HEAD_DIM: tl.constexpr,
    PADDED_QUERIES: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """`QUERIES` heads share each KV head. The three parts of the cache are contiguous."""
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    kv_heads = tl.num_programs(1).to(tl.int64)
    members, dims = tl.arange(0, PADDED_QUERIES), tl.arange(0, WIDTH)
    heads, is_head, is_dim = kv_head * QUERIES + members, members < QUERIES, dims < HEAD_DIM
    is_query = is_head[:, None] & is_dim[None, :]
    queries = tl.load(q + row * q_row + heads[:, None] * q_head + dims[None, :], mask=is_query, other=0.0)
    key = tl.load(k + row * k_row + kv_head * k_head + dims, mask=is_dim, other=0.0)
    value = tl.load(v + row * v_row + kv_head * v_head + dims, mask=is_dim, other=0.0)

    # The running softmax starts with the new token and the sink, which only the first split counts.
    score = _capped(tl.sum(queries.to(tl.float32) * key.to(tl.float32)[None, :], 1) * scale, CAP)
    most, total = score, tl.zeros_like(score)
    if sinks is not None:
        sink = tl.load(sinks + heads, mask=is_head, other=0.0).to(tl.float32)
        most = tl.maximum(score, sink)
        total = tl.where(split == 0, tl.exp(sink - most), 0.0)
    weight = tl.where(split == 0, tl.exp(score - most), 0.0)
    total, mixed = total + weight, weight[:, None] * value.to(tl.float32)[None, :]

    span, group = spans + row * 6, tl.load(cells + row) // group_size
    newest = tl.load(span + 5) - 1
    own_keys = own + (row * kv_heads + kv_head) * own_length * HEAD_DIM
    own_values = own_keys + cache_rows * kv_heads * own_length * HEAD_DIM
    common_keys = common + kv_head * common_length * HEAD_DIM
    prompt_keys = prompts + (group * kv_heads + kv_head) * prompt_length * HEAD_DIM
    most, total, mixed = _add_part(
        queries, most, total, mixed, common_keys, common_keys + kv_heads * common_length * HEAD_DIM,
        tl.load(span), tl.load(span + 1), common_length, scale, CAP, HEAD_DIM, WIDTH, TILE,
    )  # fmt: skip
    most, total, mixed = _add_part(
        queries, most, total, mixed, prompt_keys, prompt_keys + groups * kv_heads * prompt_length * HEAD_DIM,
        tl.load(span + 2), tl.load(span + 3), prompt_length, scale, CAP, HEAD_DIM, WIDTH, TILE,
    )  # fmt: skip
    most, total, mixed = _add_part(
        queries, most, total, mixed, own_keys, own_values,
        tl.load(span + 4), newest, own_length, scale, CAP, HEAD_DIM, WIDTH, TILE,
    )  # fmt: skip

    if STORES:  # no program reads this place, since a part is at least as long as a span
        place = newest % own_length * HEAD_DIM + dims
        tl.store(own_keys + place, key, mask=is_dim & (split == 0))
        tl.store(own_values + place, value, mask=is_dim & (split == 0))
    places = (row * kv_heads * QUERIES + heads) * tl.num_programs(2) + split
    total = tl.maximum(total, 1e-30)  # a later split may have had no keys
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + places[:, None] * HEAD_DIM + dims[None, :], result, mask=is_query)
    if log_sums is not None:
        tl.store(log_sums + places, most + tl.log(total), mask=is_head)


@triton.jit
def _add_part(  # type: ignore[no-untyped-def]
    queries, most, total, mixed, keys, values, first, stop, length, scale,
    CAP: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Adds this split's share of the positions from `first` to `stop` to the running softmax."""
    dims, count = tl.arange(0, WIDTH), (stop - first).to(tl.int32)
    first_index = (first % tl.maximum(length, 1)).to(tl.int32)
    for start in range(tl.program_id(2) * TILE, count, tl.num_programs(2) * TILE):
        offsets = start + tl.arange(0, TILE)
        indices = first_index + offsets
        places = tl.where(indices < length, indices, indices - length)[:, None] * HEAD_DIM + dims[None, :]
        is_read = (offsets < count)[:, None] & (dims < HEAD_DIM)[None, :]
        tile = tl.load(keys + places, mask=is_read, other=0.0)
        scores = _capped(tl.dot(queries, tl.trans(tile), input_precision="ieee") * scale, CAP)
        scores = tl.where((offsets < count)[None, :], scores, float("-inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_most[:, None]), tl.exp(most - new_most)
        tile = tl.load(values + places, mask=is_read, other=0.0)
        mixed = tl.dot(weights.to(tile.dtype), tile, mixed * decay[:, None], input_precision="ieee")
        most, total = new_most, total * decay + tl.sum(weights, 1)
    return most, total, mixed


@triton.jit
def _capped(scores, CAP: tl.constexpr):  # type: ignore[no-untyped-def]
    if CAP > 0:
        scores = (2 * tl.sigmoid(scores * (2 / CAP)) - 1) * CAP  # tanh, which Triton has only in vendors' libraries
    return scores


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(  # type: ignore[no-untyped-def]
    shares, log_sums, out, splits, HEAD_DIM: tl.constexpr, MOST_SPLITS: tl.constexpr, WIDTH: tl.constexpr
):
    query, numbers, dims = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    places, is_split, is_dim = query * splits + numbers, numbers < splits, dims < HEAD_DIM
    logs = tl.load(log_sums + places, mask=is_split, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    is_read = is_split[:, None] & is_dim[None, :]
    parts = tl.load(shares + places[:, None] * HEAD_DIM + dims[None, :], mask=is_read, other=0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + query * HEAD_DIM + dims, merged.to(out.dtype.element_ty), mask=is_dim)
