"""nki-library's two attention kernels in plain torch. They reject any input that their documentation forbids."""

import sys
from types import SimpleNamespace

import torch


def _scores(q, k, first, end, causal):
    """Returns scores of shape [heads, queries, keys], from inputs of shape [heads, n, head_dim]."""
    slots = torch.arange(k.shape[1])
    is_seen = (first <= slots) & (slots < end) & ((slots <= slots[:, None]) | (not causal))
    scores = q.float() @ k.float().repeat_interleave(len(q) // len(k), 0).mT
    return scores.masked_fill(~is_seen, -torch.inf)  # so an empty range gives NaN


def attention_cte(q, k, v, *, scale, causal_mask, tp_q, tp_k, cache_softmax, bound_min, bound_max):
    heads, length, width = q.shape
    assert (scale, tp_q, tp_k, cache_softmax) == (1.0, True, True, True)
    assert heads <= 512 and width <= 512 and length <= 131_072 and length % 512 == 0
    assert k.shape == v.shape and k.shape[1:] == q.shape[1:] and heads % len(k) == 0
    assert bound_min.shape == bound_max.shape == (heads, length, 1)
    scores = _scores(q, k, bound_min, bound_max, causal_mask)
    top = scores.amax(-1)
    weights = (scores - top[..., None]).exp()
    out = weights @ v.float().repeat_interleave(heads // len(v), 0) / weights.sum(-1, keepdim=True)
    return out.to(q.dtype), *(tensor.unflatten(1, (-1, 128)).mT for tensor in (-top, 1 / weights.sum(-1)))


def attention_bwd(q, k, v, o, dy, lse, *, bound_min, bound_max, use_causal_mask, mixed_precision, softmax_scale):
    rows, heads, _, length = q.shape
    assert (rows, mixed_precision, softmax_scale) == (1, True, 1.0)
    assert q.shape == o.shape == dy.shape and k.shape == v.shape and k.shape[2:] == q.shape[2:] and length % 512 == 0
    assert {tensor.dtype for tensor in (k, v, o, dy)} == {q.dtype}
    assert lse.shape == (rows, heads, 128, length // 128)
    assert bound_min.shape == bound_max.shape == (rows, length)
    assert lse.dtype == bound_min.dtype == bound_max.dtype == torch.float32
    dtype, (q, k, v, o, dy) = q.dtype, (tensor[0].mT.float() for tensor in (q, k, v, o, dy))
    probs = (_scores(q, k, bound_min.T, bound_max.T, use_causal_mask) - lse[0].mT.flatten(1)[..., None]).exp()
    keys, values = (tensor.repeat_interleave(heads // len(k), 0) for tensor in (k, v))
    by_score = probs * (dy @ values.mT - (dy * o).sum(-1, keepdim=True))
    dk, dv = (tensor.unflatten(0, (len(k), -1)).sum(1) for tensor in (by_score.mT @ q, probs.mT @ dy))
    return tuple(tensor.mT[None].to(dtype) for tensor in (by_score @ keys, dk, dv))


def stand_in_kernels():
    """Returns our operators, connected to the kernels above through a mock of torch-neuronx."""
    modules = {
        "torch_neuronx": SimpleNamespace(
            wrap_nki=lambda kernel: {(2,): kernel}, nki_op=lambda name, mutates_args: lambda function: function
        ),
        "torch_neuronx.utils": SimpleNamespace(get_logical_neuron_cores=lambda: "2"),
        "nkilib.core.attention.attention_cte": SimpleNamespace(attention_cte=attention_cte),
        "nkilib.core.attention.attention_bwd": SimpleNamespace(attention_bwd=attention_bwd),
    }
    sys.modules |= modules
    try:
        from torchtune_neuron.backends.nki_kernels import KERNELS
    finally:
        for name in modules:
            del sys.modules[name]
    return KERNELS
