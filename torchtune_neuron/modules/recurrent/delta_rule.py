"""The gated delta rule (Yang, Kautz and Hatamizadeh 2024) over a forest's chunks.

With S the state of a slot's parent: S <- exp(g) S, then S <- S + k u, where u = beta (v - k S). The output is q S.

Within a chunk, each u depends linearly on the u of its ancestors, which come before it, so one triangular solve yields
them all. Only each chunk's initial state is ever built, for one level of chunks at a time. The decays, the solve and
the sum of states are in fp32. Under bf16 the matmuls are in bf16, as in the published kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.forest.slots import visible
from torchtune_neuron.modules.norm import rms_norm
from torchtune_neuron.modules.recurrent.paths import Chunks

_LOWEST_LOG_DECAY = -30.0


class _Solved(NamedTuple):
    """What is needed to compute the state at any place of some chunks. Each field is [chunks, heads, ...]."""

    first: Tensor  # [key_dim, value_dim] the state that the chunk starts from
    keys: Tensor  # [size, key_dim]
    updates: Tensor  # [size, value_dim]
    decay: Tensor  # [size, size] from each ancestor to each place; 0 from places that are not ancestors
    from_first: Tensor  # [size, 1] the decay of `first`


class DeltaRule:
    def __init__(self, compile: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function) -> None:
        self._gather, self._solve, self._states = compile(_gather), compile(_solve), compile(_states)

    def __call__(
        self, chunks: Chunks, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, exits: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns each slot's output, and the states at the slots `exits`.

        `q` and `k` are [slots, key heads, key_dim], `v` is [slots, heads, value_dim], and the others [slots, heads].
        """
        sizes = [len(level) for level in chunks.entries]
        gathered = self._gather(chunks.slots, chunks.ends, q, k, v, g, beta)
        solved: list[_Solved] = []
        outputs = []
        for entries, *level in zip(chunks.entries, *(x.split(sizes) for x in gathered), strict=True):
            if solved:
                first = self._states(entries, *solved[-1])
            else:
                first = g.new_zeros(len(entries), g.shape[1], k.shape[2], v.shape[2])
            output, *known = self._solve(first, *level)
            outputs.append(output)
            solved = [*solved, _Solved(first, *known)] if exits is not None else [_Solved(first, *known)]
        output = torch.cat(outputs).flatten(0, 1).index_select(0, chunks.place_of)
        if exits is None:
            return output, None
        return output, _states(chunks.place_of[exits], *map(torch.cat, zip(*solved, strict=True)))

    def step(self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """Advances each row of `state`, [rows, heads, key_dim, value_dim], in place by one token.

        Returns the outputs.
        """
        q, k = (_unit(x).repeat_interleave(v.shape[1] // k.shape[1], 1)[:, :, None] for x in (q, k))
        state.mul_(g.exp()[..., None, None])
        state.addcmul_(k.mT, (v[:, :, None] - k @ state) * beta[..., None, None])
        return (q @ state)[:, :, 0] * k.shape[-1] ** -0.5


def _unit(x: Tensor) -> Tensor:
    x = x.float()
    return x * (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() + 1e-6).rsqrt()


def _gather(
    slots: Tensor, ends: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, ...]:
    """Lays the inputs out as [chunks, heads, size, ...], and does all that needs no state."""

    def chunked(x: Tensor) -> Tensor:
        heads = torch.arange(x.shape[1], device=x.device)[:, None]
        rows = slots[:, None] * x.shape[1] + heads  # [chunks, heads, size]
        return torch.nn.functional.embedding(rows, x.reshape(x.shape[0] * x.shape[1], -1))

    dtype = v.dtype if v.dtype == torch.bfloat16 else torch.float32
    q, k = (chunked(rms_norm(x, 1e-6 / x.shape[2], x.shape[2] ** power, dtype)) for x, power in ((q, -1), (k, -0.5)))
    v, g, beta = chunked(v).to(dtype), chunked(g), chunked(beta)
    places = torch.arange(slots.shape[1], device=slots.device)
    is_ancestor = visible(places[:, None], places, ends[:, None, None]).float()  # [chunks, 1, size, size]
    depth = (is_ancestor * g.mT).sum(-1, keepdim=True)  # the log decay along each path
    # A smaller decay is effectively 0, and CPUs are slow on subnormal numbers.
    decay = (depth - depth.mT).clamp(_LOWEST_LOG_DECAY, 0).exp() * is_ancestor
    k_k, q_k = k @ k.mT, q @ k.mT
    if (group := v.shape[1] // k.shape[1]) > 1:
        q, k, k_k, q_k = (x.repeat_interleave(group, 1) for x in (q, k, k_k, q_k))
    # The solver reads only what lies below the diagonal.
    inverse = torch.linalg.solve_triangular(
        decay * beta * k_k, beta[..., 0].diag_embed(), upper=False, unitriangular=True
    )
    return q, k, v, inverse.to(dtype), (decay * q_k).to(dtype), decay, depth.clamp(min=_LOWEST_LOG_DECAY).exp()


def _solve(
    first: Tensor, q: Tensor, k: Tensor, v: Tensor, inverse: Tensor, scores: Tensor, decay: Tensor, from_first: Tensor
) -> tuple[Tensor, ...]:
    state, faded = first.to(v.dtype), from_first.to(v.dtype)
    updates = inverse @ torch.addcmul(v, k @ state, -faded)
    return torch.addcmul(scores @ updates, q @ state, faded).transpose(1, 2), k, updates, decay, from_first


def _states(places: Tensor, first: Tensor, keys: Tensor, updates: Tensor, decay: Tensor, from_first: Tensor) -> Tensor:
    """Returns the states at `places`, which index the flattened chunks that the other arguments describe."""
    chunk, row = places // decay.shape[-1], places % decay.shape[-1]
    first, keys, updates = (_rows(x, chunk) for x in (first, keys, updates))
    written = keys.mT @ (updates * decay[chunk, :, row, :, None].to(updates.dtype))
    return torch.addcmul(written, first, from_first[chunk, :, row, :, None])


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Computes `x[index]` as an embedding lookup, whose backward adds whole rows in a deterministic order."""
    return torch.nn.functional.embedding(index, x.flatten(1)).view(-1, *x.shape[1:])
