"""XLA with a process for each core: tensor parallelism on plain tensors, and ZeRO-1 over the data groups."""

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
    """A core holds its tensor shard of the model, and of that only some rows of the master weights and moments."""

    def __init__(self, backend: Backend, mesh: MeshShape, ranks: np.ndarray) -> None:
        super().__init__(backend, mesh)
        self._tensor, self._data, self._world = (
            XLAGroup(groups_along(ranks, *axes), dist.get_rank()) for axes in (["tensor"], ["shard"], AXES)
        )
        self._masters: dict[str, nn.Parameter] = {}
        self._cuts: dict[str, int] = {}  # the dimension, of each parameter that tensor parallelism cuts
        self._shapes: dict[str, torch.Size] = {}  # of this core's parts
        self.data_ranks, self.counts_results = (self._data.rank,), self._tensor.rank == 0

    def arrange(self, model: TransformerDecoder) -> None:
        if self.mesh.tensor > 1:
            arrange_for_shards(model, self.mesh.tensor)

    def place(self, model: TransformerDecoder) -> None:
        if self.mesh.tensor > 1:
            apply_tensor_parallel(model, self._tensor, self._note_cut)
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
        """This rank's rows of a master weight. Those past the region's end are padding."""
        part = self._part(name, tensor)
        rows, *columns = part.region
        start = min(rows.start + self._data.rank * len(tensor), rows.stop)
        return part._replace(region=(slice(start, min(start + len(tensor), rows.stop)), *columns))

    def held(self, model: TransformerDecoder) -> Iterator[tuple[str, Shard]]:
        for name, parameter in model.named_parameters():
            part = self._part(name, parameter)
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
            if self._tensor.size > 1 and name not in self._cuts:  # each copy saw other tokens or heads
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

    def _note_cut(self, name: str, own: Tensor, dim: int | None) -> Tensor:
        if dim is not None:
            self._cuts[name] = dim
        return own

    def _part(self, name: str, values: Tensor) -> Shard:
        """`values`, with the region of this core's tensor shard of a parameter."""
        shape, cut = self._shapes.get(name, values.shape), self._cuts.get(name)
        starts = [self._tensor.rank * size * (dim == cut) for dim, size in enumerate(shape)]
        region = tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))
        return Shard(values, region, is_primary=cut is not None or self._tensor.rank == 0)
