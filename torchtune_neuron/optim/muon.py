"""Muon (Jordan et al. 2024) for the blocks' matrices, and AdamW for the embeddings, norms and biases.

Muon orthogonalises a whole matrix, so the ranks assemble each matrix, and every rank keeps its shard of the result.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.config.schema import GroupSection, OptimizerSection
from torchtune_neuron.optim import rounding
from torchtune_neuron.optim.adamw import AdamW
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.utils.seeds import derive_seed

_EMBEDDINGS = ("embedding.weight", "head.weight", "layer_inputs.table", "vision.tower.positions.weight")
_MOMENTUM = "momentum_buffer"


def as_section(defaults: dict[str, Any]) -> tuple[OptimizerSection, dict[str, Any]]:
    """Splits the settings of a `torch.optim.Muon` into an `OptimizerSection` and the remaining options."""
    shared = {key: defaults[key] for key in ("lr", "weight_decay", "momentum")}
    return OptimizerSection(name="muon", **shared), {key: defaults[key] for key in defaults.keys() - shared.keys()}


class Muon(AdamW):
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        groups: dict[str, GroupSection],
        section: OptimizerSection,
        placement: Placement,
        seed: int,
        compile: bool,
        options: dict[str, Any],
    ) -> None:
        """`options` are passed to `torch.optim.Muon`."""
        self._matrices = {name for name, weight in parameters.items() if weight.dim() == 2 and name not in _EMBEDDINGS}
        self._options, self._nesterov = options, options.get("nesterov", True)
        super().__init__(parameters, groups, section, placement, seed, compile)
        self.name = "torch.optim.Muon"
        matrices = ((name, weight) for name, weight in parameters.items() if name in self._matrices)
        self.state[_MOMENTUM] = {name: placement.zeros_like(name, weight, weight.dtype) for name, weight in matrices}

    def has_moments(self, name: str) -> bool:
        return name not in self._matrices

    @torch.no_grad()
    def update(self, names: list[str]) -> None:
        super().update([name for name in names if name not in self._matrices])
        for name in names:
            if name in self._matrices and self.parameters[name].grad is not None and len(self.parameters[name]):
                self._update_matrix(name, self.parameters[name])

    def _update_matrix(self, name: str, parameter: nn.Parameter) -> None:
        held: Any = (parameter, parameter.grad, self.state[_MOMENTUM][name])
        shard, grad, buffer = (self._placement.shard(name, tensor) for tensor in held)
        gradient, momentum = grad.values.float() * self._gradient_factor, self._section.momentum
        mean = buffer.values.float().lerp_(gradient, 1 - momentum)
        buffer.values.copy_(mean)
        whole = gradient.new_zeros(parameter.shape, device=self._backend.device)  # too many matmuls for a host
        if shard.is_primary:
            whole[shard.region].copy_(gradient.lerp_(mean, momentum) if self._nesterov else mean)
        lr, weight_decay = self._lr_and_decay(name)
        change = self._orthogonalised(self._placement.sum_over_shards(whole), lr)[shard.region].to(self._device)
        exact = change.add(shard.values, alpha=1 - lr * weight_decay)
        if parameter.dtype != torch.bfloat16:
            shard.values.copy_(exact)
            return
        seed = derive_seed(self._seed, self._step, name, [span.start for span in shard.region])
        for stored, wanted, noise in self._slices([shard.values, exact], seed):
            stored.copy_(rounding.to_bf16(wanted, noise))

    def _orthogonalised(self, direction: Tensor, lr: float) -> Tensor:
        """Returns the update of torch's Muon for `direction`: one step from zero weights, without momentum."""
        scratch = torch.zeros_like(direction)
        scratch.grad = direction
        torch.optim.Muon([scratch], lr, weight_decay=0, momentum=0, **self._options).step()
        return scratch
