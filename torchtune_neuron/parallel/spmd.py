"""XLA's SPMD: one program is written for whole tensors, and the compiler shards it over the mesh."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime
from torch import Tensor, nn

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.weight_map import Shard
from torchtune_neuron.forest.forest import Forest, stack_forests
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.parallel.tensor import sharded_dims

_BATCH = ("replicate", "shard")


class SPMDPlacement(Placement):
    """Every host runs the same program on the same passes, and sends each of its devices a shard."""

    def __init__(self, backend: Backend, mesh: MeshShape) -> None:
        super().__init__(backend, mesh)
        self._device_mesh = spmd.Mesh(np.arange(mesh.devices), mesh[:3], mesh._fields[:3])
        self.is_copy = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
        self._specs: dict[str, tuple] = {}
        self.data_ranks = range(mesh.data_ranks)

    def place(self, model: TransformerDecoder) -> None:
        dims = sharded_dims(model, self.mesh.tensor)
        specs = {name: self._spec(parameter, dims.get(parameter)) for name, parameter in model.named_parameters()}
        self._specs = specs | self._specs
        for name, parameter in list(model.named_parameters()):
            # Copying from the host gives each device only its shard. `torch.empty` would allocate it whole on each.
            module, _, leaf = name.rpartition(".")
            values = self._marked(
                torch.zeros(parameter.shape, dtype=parameter.dtype).to(self.backend.device), specs[name]
            )
            model.get_submodule(module).register_parameter(leaf, nn.Parameter(values, parameter.requires_grad))
        for block in model.layers:
            block.register_forward_hook(self._mark_stream)
        model.embedding.register_forward_hook(self._mark_stream)

    def shard(self, name: str, tensor: Tensor) -> Shard:
        return Shard.whole(tensor)._replace(values=tensor, to_host=_gather_on_host)

    def zeros_like(self, name: str, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return self._marked(torch.zeros(parameter.shape, dtype=dtype).to(self.backend.device), self._specs[name])

    def to_device(self, forests: Sequence[Forest]) -> Forest:
        def move(tensor: Tensor) -> Tensor:
            moved = tensor.to(self.backend.device)
            return self._marked(moved, (_BATCH, None)) if tensor.dim() == 2 else moved

        return stack_forests(forests).map(move)

    def before_backward(self, model: TransformerDecoder, *, is_last_pass: bool) -> None:
        # With gradients allocated in advance, a step's first pass compiles to the same program as its later ones.
        for name, parameter in self.trainable(model).items():
            if parameter.grad is None:
                parameter.grad = self.zeros_like(name, parameter, parameter.dtype)

    def _mark_stream(self, block: nn.Module, arguments: Any, result: Any) -> None:
        """Also shards the residual stream along the sequence, so that tensor-parallel ranks do not repeat the norms."""
        stream = result[0] if isinstance(result, tuple) else result
        self._marked(stream, (_BATCH, None if stream.shape[1] % self.mesh.tensor else "tensor", None))

    def _spec(self, parameter: nn.Parameter, tensor_dim: int | None) -> tuple:
        axes: list[Any] = [None] * parameter.dim()
        if tensor_dim is not None:
            axes[tensor_dim] = "tensor"
        if parameter.dim() == 2:
            axes[axes.index(None)] = "shard"
        sizes = self.mesh._asdict()
        return tuple(
            axis if axis and size % sizes[axis] == 0 else None for axis, size in zip(axes, parameter.shape, strict=True)
        )

    def _marked(self, tensor: Tensor, spec: tuple) -> Tensor:
        if self.mesh.devices > 1:
            spmd.mark_sharding(tensor, self._device_mesh, spec)
        return tensor


def _gather_on_host(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor on the host.

    `tensor.cpu()` would compile a program for the gather at every save, so it is used only with several hosts.
    """
    if "devices=" not in torch_xla._XLAC._get_xla_sharding_spec(tensor) or torch_xla.runtime.process_count() > 1:
        return tensor.cpu()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for shard in spmd.XLAShardedTensor(tensor).local_shards:
        whole[tuple(shard.indices)] = shard.data
    return whole
