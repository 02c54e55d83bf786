"""The base placement, for a model on one device. Placements for several devices override parts of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.weight_map import Shard
from torchtune_neuron.forest import Forest
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.utils import transfers


def replace_parameter(model: nn.Module, name: str, values: Tensor) -> None:
    """Replaces a parameter's values. If they are only a shard, the module records the full shape."""
    path, _, leaf = name.rpartition(".")
    module, old = model.get_submodule(path), model.get_parameter(name)
    if values.shape != old.shape:
        module.__dict__.setdefault("whole_shapes", {}).setdefault(leaf, tuple(old.shape))
    module.register_parameter(leaf, nn.Parameter(values, old.requires_grad))


def frozen_vision(model: TransformerDecoder) -> nn.Module | None:
    """Returns the vision tower if it is frozen, together with the projector if that is frozen too."""
    parts = (model.vision, model.vision.tower) if model.vision else ()
    return next((part for part in parts if not any(weight.requires_grad for weight in part.parameters())), None)


class Placement:
    loss_factor = 1  # undoes an average over ranks, where gradients must be summed
    counts_results = True  # among the processes that compute the same pass, this one reports the results
    is_copy = False  # another host computes the same results, and reports them
    noise_key: tuple[int, ...] = ()  # gives different random noise to processes that compute different parts of a pass
    runs_passes_in_turn = True  # if false, passes overlap, so the ranks cannot synchronise between two of them
    data_ranks: Sequence[int] = (0,)  # the data-parallel ranks whose passes this process computes

    def __init__(self, backend: Backend, mesh: MeshShape) -> None:
        self.backend, self.mesh = backend, mesh

    def arrange(self, model: TransformerDecoder) -> None:
        """Changes shapes and weight specs as this placement needs, before the model is checked."""

    def place(self, model: TransformerDecoder) -> None:
        """Allocates the parameters of a model that is on the meta device."""
        self.backend.allocate(model)

    def trainable(self, model: TransformerDecoder) -> dict[str, nn.Parameter]:
        """Returns the parameters that the optimizer updates, by name."""
        self.reshard(model)
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}

    def shard(self, name: str, tensor: Tensor) -> Shard:
        """Returns this process's shard of a trainable parameter, of its gradient, or of its optimizer state."""
        return Shard.whole(tensor)

    def held(self, model: TransformerDecoder) -> Iterator[tuple[str, Shard]]:
        """Yields every shard that loading must fill."""
        self.reshard(model)
        return ((name, self.shard(name, parameter)) for name, parameter in model.named_parameters())

    def whole(self, parameter: Tensor, dtype: Any) -> Tensor:
        """Returns the whole parameter on this process's device. It copies only to gather shards or to cast."""
        return parameter.detach().to(dtype)

    def zeros_like(self, name: str, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(parameter, dtype=dtype)

    def to_device(self, forests: Sequence[Forest]) -> Forest:
        """Moves a pass to the device, given a forest for each of `data_ranks`."""
        return forests[0].map(lambda tensor: transfers.to_device(tensor, self.backend.device))

    def reshard(self, model: TransformerDecoder) -> None:
        """Drops gathered copies of the weights."""

    def backward(self, model: TransformerDecoder, loss: Tensor, *, is_last_pass: bool) -> None:
        """Accumulates a pass's gradient. A pipeline may delay this, but all are done when the last pass returns."""
        self.before_backward(model, is_last_pass=is_last_pass)
        loss.backward()

    def before_backward(self, model: TransformerDecoder, *, is_last_pass: bool) -> None: ...

    def abandon_step(self, model: TransformerDecoder) -> bool:
        """Discards the passes that a failure left unfinished, and returns whether a new step can follow."""
        return True

    def reduce_gradients(self, model: TransformerDecoder) -> None: ...

    def after_update(self, model: TransformerDecoder) -> None: ...

    def sum(self, values: Tensor) -> Tensor:
        """Sums a tensor over all processes, on the device."""
        return values

    def sum_over_shards(self, values: Tensor) -> Tensor:
        """Sums a tensor over the processes that have the same layers as this one."""
        return self.sum(values)

    def reported(self, values: Tensor) -> Tensor:
        """Returns this process's term in a sum of results over all processes: `values`, or zeros for a duplicate."""
        return values if self.counts_results and not self.is_copy else torch.zeros_like(values)
