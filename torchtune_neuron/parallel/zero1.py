"""XLA with one process per core: tensor parallelism on plain tensors, and ZeRO-1 over the data-parallel ranks."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.weight_map import Shard
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.collectives import XLAGroup
from torchtune_neuron.parallel.mesh import AXES, MeshShape, groups_along
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.parallel.tensor import apply_tensor_parallel, arrange_for_shards


class Zero1Placement(Placement):
    """Each core has a tensor-parallel shard of the model, and some rows of its master weights and optimizer state."""

    def __init__(self, backend: Backend, mesh: MeshShape, ranks: np.ndarray) -> None:
        super().__init__(backend, mesh)
        self._tensor, self._data, self._world = (
            XLAGroup(groups_along(ranks, *axes), dist.get_rank()) for axes in (["tensor"], ["shard"], AXES)
        )
        self._masters: dict[str, nn.Parameter] = {}
        self._sharded_dims: dict[str, int] = {}  # of each parameter that tensor parallelism shards
        self._shapes: dict[str, torch.Size] = {}  # of this core's tensor-parallel shards
        self.data_ranks, self.counts_results = (self._data.rank,), self._tensor.rank == 0

    def arrange(self, model: TransformerDecoder) -> None:
        if self.mesh.tensor > 1:
            arrange_for_shards(model, self.mesh.tensor)

    def place(self, model: TransformerDecoder) -> None:
        if self.mesh.tensor > 1:
            apply_tensor_parallel(model, self._tensor, self._note_sharded_dim)
        for name, parameter in model.named_parameters():
            self._shapes[name] = parameter.shape
            if parameter.requires_grad:
                shape = (-(-len(parameter) // self._data.size), *parameter.shape[1:])
                self._masters[name] = nn.Parameter(torch.zeros(shape, dtype=parameter.dtype).to(self.backend.device))
        if model.compute_dtype and all(parameter.requires_grad for parameter in model.parameters()):
            model.to(model.compute_dtype)
        super().place(model)

    def trainable(self, model: TransformerDecoder) -> dict[str, nn.Parameter]:
        return self._masters

    def shard(self, name: str, tensor: Tensor) -> Shard:
        """Returns this rank's rows of a master weight. Rows past the end of the region are padding."""
        part = self._tensor_shard(name, tensor)
        rows, *columns = part.region
        start = min(rows.start + self._data.rank * len(tensor), rows.stop)
        return part._replace(region=(slice(start, min(start + len(tensor), rows.stop)), *columns))

    def held(self, model: TransformerDecoder) -> Iterator[tuple[str, Shard]]:
        for name, parameter in model.named_parameters():
            part = self._tensor_shard(name, parameter)
            master_dtype = self._masters[name].dtype if name in self._masters else None
            yield name, part._replace(is_primary=part.is_primary and self._data.rank == 0, master_dtype=master_dtype)
        yield from ((name, self.shard(name, master)) for name, master in self._masters.items())

    def before_backward(self, model: TransformerDecoder, *, is_last_pass: bool) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros(parameter.shape, dtype=parameter.dtype).to(parameter.device)

    def reduce_gradients(self, model: TransformerDecoder) -> None:
        for name, master in self._masters.items():
            gradient = model.get_parameter(name).grad
            assert gradient is not None
            padding = (0, 0) * (master.dim() - 1) + (0, len(master) * self._data.size - len(gradient))
            summed = self._data.reduce_scatter(nn.functional.pad(gradient.float(), padding), 0)
            if self._tensor.size > 1 and name not in self._sharded_dims:  # each replica saw different tokens or heads
                summed = self._tensor.all_reduce(summed)
            master.grad = summed.to(master.dtype)

    @torch.no_grad()
    def after_update(self, model: TransformerDecoder) -> None:
        for name, master in self._masters.items():
            parameter = model.get_parameter(name)
            parameter.copy_(self._data.all_gather(master.to(parameter.dtype), 0)[: len(parameter)])
            master.grad = None

    def sum(self, values: Tensor) -> Tensor:
        return self._world.all_reduce(values)

    def _note_sharded_dim(self, name: str, own: Tensor, dim: int | None) -> Tensor:
        if dim is not None:
            self._sharded_dims[name] = dim
        return own

    def _tensor_shard(self, name: str, values: Tensor) -> Shard:
        """Returns `values`, with the region of the parameter that this core's tensor-parallel shard covers."""
        shape, sharded_dim = self._shapes.get(name, values.shape), self._sharded_dims.get(name)
        starts = [self._tensor.rank * size if dim == sharded_dim else 0 for dim, size in enumerate(shape)]
        region = tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))
        return Shard(values, region, is_primary=sharded_dim is not None or self._tensor.rank == 0)
