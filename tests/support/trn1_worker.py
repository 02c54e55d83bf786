"""A worker for `train_on_ranks` with one XLA process per core. It runs xla_model's three collectives over gloo."""

import runpy
import sys
from functools import cache
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support.stand_ins import XLAOnCPU
from torchtune_neuron.backends import BACKENDS


@cache
def _own(groups):
    assert sorted(rank for group in groups for rank in group) == list(range(dist.get_world_size()))
    return dist.new_subgroups_by_enumeration(list(map(list, groups)))[0]


def _everyones(value, groups, pin_layout):
    assert pin_layout is False
    values = [torch.empty_like(value, memory_format=torch.contiguous_format) for _ in groups[0]]
    dist.all_gather(values, value.detach().contiguous(), group=_own(tuple(map(tuple, groups))))
    return values


def all_reduce(reduce_type, inputs, scale=1.0, groups=None, pin_layout=True):
    return torch.stack(_everyones(inputs, groups, pin_layout)).sum(0) * scale


def all_gather(value, dim=0, groups=None, output=None, pin_layout=True):
    return torch.cat(_everyones(value, groups, pin_layout), dim)


def reduce_scatter(reduce_type, input, scale, scatter_dim, shard_count, groups=None, output=None, pin_layout=True):
    (own,) = (group for group in groups if dist.get_rank() in group)
    assert shard_count == len(own)
    assert input.shape[scatter_dim] % shard_count == 0
    summed = all_reduce(reduce_type, input, scale, groups, pin_layout)
    return summed.chunk(shard_count, scatter_dim)[own.index(dist.get_rank())].contiguous()


if __name__ == "__main__":
    calls = SimpleNamespace(
        REDUCE_SUM="sum", all_reduce=all_reduce, all_gather=all_gather, reduce_scatter=reduce_scatter
    )
    sys.modules["torch_xla.core"] = SimpleNamespace(xla_model=calls)
    BACKENDS["xla"] = XLAOnCPU
    runpy.run_module("tests.support.worker", run_name="__main__")
