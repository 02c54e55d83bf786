"""Attention over a forest by a flash kernel that takes one range of keys for each query, as Trainium's does.

A query's ancestors are a few runs of slots. The kernel is called once for each, and the results are merged by their
log-sum-exp. Backward is called as often, with the merged output, and its gradients add up.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.forest.slots import parents_of
from torchtune_neuron.modules.mixer import AttendingMixer
from torchtune_neuron.utils import transfers

_TILE = 128  # the kernels keep the statistic of query i at [i % 128, i // 128]


class FlashKernels(NamedTuple):
    """nki-library's `attention_cte` and `attention_bwd`. Both take the bounds and whether the call is causal last."""

    forward: Callable[..., tuple[Tensor, Tensor, Tensor]]  # of q, k and v, each [heads, n, head_dim]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]  # of q, k, v, out, its gradient and lse, [1, heads, ..., n]


class RunAttention:
    def __init__(
        self, positions: Tensor, calls: int, windows: Iterable[int | None], kernels: FlashKernels, device: torch.device
    ) -> None:
        """`positions` are those of a forest of one row, on the host, that was built for `calls` runs."""
        self._kernels, depths = kernels, positions.numpy()[0]
        self._runs = {
            x: transfers.to_device(torch.from_numpy(key_runs(depths, calls, x)), device) for x in set(windows)
        }

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layer: AttendingMixer) -> Tensor:
        # With bounds, the kernel takes no scale.
        return _Attend.apply(q * layer.scale, k, v, self._runs[layer.window], self._kernels)


def key_runs(depths: np.ndarray, calls: int, window: int | None) -> np.ndarray:
    """For each call and query: its first key, one past its last, and whether it has that run. [calls, 3, n]."""
    slots, parents = np.arange(len(depths)), parents_of(depths)
    run_starts = np.maximum.accumulate(np.where(parents == slots - 1, 0, slots))
    runs, last = [], slots  # each query's deepest ancestor that no call has covered
    for _ in range(calls):
        first = run_starts[last]
        trimmed = np.maximum(first, last + depths - depths[last] - window + 1) if window else first
        has_run = (last >= 0) & (trimmed <= last)
        # An empty range may give NaN, so a query without the run looks at itself, and that result is dropped.
        runs.append([np.where(has_run, trimmed, slots), np.where(has_run, last, slots) + 1, has_run])
        last = np.where(last >= 0, parents[first], -1)
    if (last >= 0).any():
        raise ValueError(f"This forest needs more than {calls} runs.")
    return np.array(runs, np.float32)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, kernels: FlashKernels) -> Tensor:
        inputs, outs, log_sums = [each[0].contiguous() for each in (q, k, v)], [], []
        for call, (first, end, has_run) in enumerate(runs):
            bounds = (each[None, :, None].repeat(q.shape[1], 1, 1) for each in (first, end))
            out, neg_max, sum_recip = kernels.forward(*inputs, *bounds, call == 0)
            log_sum = -(neg_max.float() + sum_recip.float().log()).mT.flatten(1)  # [heads, n]
            outs.append(out)
            log_sums.append(torch.where(has_run > 0, log_sum, torch.finfo(torch.float32).min))
        total = torch.stack(log_sums).logsumexp(0)
        parts = [out * (log_sum - total).exp()[..., None] for out, log_sum in zip(outs, log_sums, strict=True)]
        merged = sum(parts[1:], parts[0]).to(q.dtype)[None]
        ctx.save_for_backward(q, k, v, merged, total, runs)
        ctx.kernels = kernels
        return merged

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, total, runs = ctx.saved_tensors
        inputs = [each.mT.contiguous() for each in tensors]
        log_sums = total.unflatten(1, (-1, _TILE)).mT.contiguous()[None]
        gradients: list[Any] = [0, 0, 0]
        for call, (first, end, has_run) in enumerate(runs):
            own = (grad_out.mT * has_run.to(grad_out.dtype)).contiguous()
            parts = ctx.kernels.backward(*inputs, own, log_sums, first[None], end[None], call == 0)
            gradients = [earlier + part.float() for earlier, part in zip(gradients, parts, strict=True)]
        return *(each.mT.to(grad_out.dtype) for each in gradients), None, None
