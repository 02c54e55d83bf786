"""An optimizer's state on disk."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.reading import StoredTensors
from torchtune_neuron.checkpoint.weight_map import Shard, WeightMap
from torchtune_neuron.checkpoint.writing import Header, write_tensors
from torchtune_neuron.optim.optimizers import Optimizer, TorchOptimizer
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.utils.files import read_json, write_json

_SCALARS, _OTHER_SHAPES = "optimizer_scalars.json", "optimizer_other.safetensors"


class StoredOptimizer:
    """Saves and loads an optimizer's state. Each kind of state is one file, keyed by the weights' stored names."""

    def __init__(self, optimizer: Optimizer, placement: Placement, weight_map: WeightMap) -> None:
        self._optimizer, self._placement, self._weight_map = optimizer, placement, weight_map

    def snapshot(self, keep: Callable[[str, Shard], Shard]) -> Callable[[Path, bool], None]:
        """Returns `write(folder, is_main)`, which writes the current state. `keep` may copy each named shard."""
        shaped, other, scalars = self._state_by_shape()
        shard, weight_map = self._placement.shard, self._weight_map
        by_kind = {
            kind: {name: keep(f"{kind}/{name}", shard(name, tensor)) for name, tensor in tensors.items()}
            for kind, tensors in shaped.items()
        }
        headers = {key: Header(tuple(tensor.shape), tensor.dtype) for key, tensor in other.items()}
        others = {key: keep(key, shard(key, tensor)) for key, tensor in other.items()}
        values = {
            f"{kind}/{piece.name}": value.item() if isinstance(value, Tensor) else value
            for (kind, name), value in scalars.items()
            for piece in weight_map.pieces[name]
        }

        def write(folder: Path, is_main: bool) -> None:
            for kind, shards in by_kind.items():
                weight_map.save(folder / f"{kind}.safetensors", shards, None, is_main=is_main)
            if others:
                parts = ((key, shard.region, shard.values) for key, shard in others.items() if shard.is_primary)
                write_tensors(folder / _OTHER_SHAPES, headers, parts, is_main=is_main)
            if values and is_main:
                write_json(folder / _SCALARS, values)

        return write

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        self._optimizer.prepare_to_load()
        shaped, other, scalars = self._state_by_shape()
        remedy = "Resume with the optimizer, model and freeze settings that the checkpoint was saved with."
        for kind, tensors in shaped.items():
            stored = StoredTensors.find(folder, [f"{kind}.safetensors"]).with_vision()
            stored.require(self._weight_map.shapes_of(list(tensors)), remedy)
            for name, tensor in tensors.items():
                self._weight_map.load(name, self._placement.shard(name, tensor), stored.read)
        if other:
            stored = StoredTensors.find(folder, [_OTHER_SHAPES])
            stored.require({key: tuple(tensor.shape) for key, tensor in other.items()}, remedy)
            for key, tensor in other.items():
                shard = self._placement.shard(key, tensor)
                shard.values.copy_(stored.read(key, shard.region))
        values = read_json(folder / _SCALARS) if scalars else {}
        for (kind, name), current in scalars.items():
            assert isinstance(self._optimizer, TorchOptimizer)
            value = values[f"{kind}/{self._weight_map.pieces[name][0].name}"]
            state = self._optimizer.optimizer.state[self._optimizer.parameters[name]]
            state[kind] = current.fill_(value) if isinstance(current, Tensor) else value

    def _state_by_shape(self) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor], dict[tuple[str, str], Any]]:
        """Divides the state into tensors shaped like their parameter, other tensors, and scalars."""
        shaped: dict[str, dict[str, Tensor]] = defaultdict(dict)
        other, scalars = {}, {}
        for kind, values in self._optimizer.state.items():
            for name, value in values.items():
                if not isinstance(value, Tensor) or not value.dim():
                    scalars[kind, name] = value
                elif value.shape == self._optimizer.parameters[name].shape:
                    shaped[kind][name] = value
                else:
                    other[f"{kind}/{name}"] = value
        return shaped, other, scalars
