"""Collectives within a group of ranks, and their gradients."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

# torch 2.13 renamed these.
_ALL_GATHER = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)
_REDUCE_SCATTER = getattr(collectives, "reduce_scatter_single", collectives.reduce_scatter_tensor)


class Group(ABC):
    """The ranks along some axes of a mesh. Its collectives are not differentiable."""

    size: int
    rank: int

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def all_gather(self, x: Tensor, dim: int) -> Tensor: ...

    @abstractmethod
    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor: ...


class MeshGroup(Group):
    """A one-dimensional `DeviceMesh`."""

    def __init__(self, mesh: Any) -> None:
        self.mesh, self.size, self.rank = mesh, mesh.size(), mesh.get_local_rank()

    def all_reduce(self, x: Tensor) -> Tensor:
        return collectives.wait_tensor(collectives.all_reduce(x, "sum", self.mesh))

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        gathered = _ALL_GATHER(x.transpose(0, dim).contiguous(), 0, self.mesh)
        return collectives.wait_tensor(gathered).transpose(0, dim)

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        summed = _REDUCE_SCATTER(x.transpose(0, dim).contiguous(), "sum", 0, self.mesh)
        return collectives.wait_tensor(summed).transpose(0, dim)

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """Sends `sent[rank]` rows of `x` to each rank. By default, the rows are split evenly."""
        return collectives.wait_tensor(collectives.all_to_all_single(x.contiguous(), received, sent, self.mesh))


class XLAGroup(Group):
    """A group on XLA, where torch's collectives ignore their group. Each call must list every group of the axis."""

    def __init__(self, groups: list[list[int]], rank: int) -> None:
        from torch_xla.core import xla_model

        (own,) = (group for group in groups if rank in group)
        self.size, self.rank = len(own), own.index(rank)
        self._xla, self._options = xla_model, {"groups": groups, "pin_layout": False}

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._xla.all_reduce(self._xla.REDUCE_SUM, x, **self._options)

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        return self._xla.all_gather(x, dim % x.dim(), **self._options)

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        return self._xla.reduce_scatter(self._xla.REDUCE_SUM, x, 1.0, dim % x.dim(), self.size, **self._options)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return group.all_gather(x, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.reduce_scatter(gradient, ctx.dim), None, None


class ScatterSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group, ctx.dim = group, dim
        return group.reduce_scatter(x, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.group.all_gather(gradient, ctx.dim), None, None


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: MeshGroup, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        return group.all_to_all(x, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.group.all_to_all(gradient, ctx.received, ctx.sent), None, None, None
