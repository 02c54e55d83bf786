"""Our AdamW, Muon or any torch optimizer, behind one interface."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.config.component import Component
from torchtune_neuron.config.schema import (
    Config,
    GroupSection,
    OptimizerSection,
    optimizer_groups,
    parallel_of,
    uses_muon,
)
from torchtune_neuron.optim.adamw import AdamW
from torchtune_neuron.optim.muon import Muon, as_section
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError


class TorchOptimizer:
    starts_after = 0  # it counts its own steps

    def __init__(
        self, parameters: dict[str, nn.Parameter], groups: dict[str, GroupSection], component: Component
    ) -> None:
        self.name, self.parameters = component.path, parameters
        by_settings = defaultdict(list)
        for name, parameter in parameters.items():
            group = groups.get(name)
            by_settings[(group.lr_scale, group.weight_decay) if group else (1.0, None)].append(parameter)
        listed = [
            {"params": members} | ({} if decay is None else {"weight_decay": decay})
            for (_, decay), members in by_settings.items()
        ]
        self.optimizer = build_torch_optimizer(component, listed if groups else list(parameters.values()))
        self._peaks = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.peak_lr = self._peaks[0]
        if groups:
            self._peaks = [peak * scale for peak, (scale, _) in zip(self._peaks, by_settings, strict=True)]

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """The optimizer's state by kind, such as `momentum_buffer`, and then by parameter."""
        state: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, parameter in self.parameters.items():
            for kind, value in self.optimizer.state.get(parameter, {}).items():
                state[kind][name] = value
        return state

    def prepare_to_load(self) -> None:
        """Creates the state that loading fills.

        A torch optimizer creates its state in its first step, so this takes one step at a learning rate of zero.
        """
        for parameter in self.parameters.values():
            parameter.grad = torch.ones_like(parameter)
        self.begin(0, 0.0, None)
        self.update([])
        self.optimizer.zero_grad()

    def begin(self, step: int, lr_factor: float, gradient_factor: Tensor | None) -> None:
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * lr_factor
        if gradient_factor is None:
            return
        for parameter in self.parameters.values():
            if (gradient := parameter.grad) is not None:
                getattr(gradient, "_local_tensor", gradient).mul_(gradient_factor.to(gradient.device))

    def update(self, names: list[str]) -> None:
        self.optimizer.step()


Optimizer = AdamW | TorchOptimizer


def build_optimizer(
    parameters: dict[str, nn.Parameter], groups: dict[str, GroupSection], config: Config, placement: Placement
) -> Optimizer:
    """Builds the config's optimizer. `groups` maps a parameter's name to its group, if it has one."""
    section, rest = config.optimizer, (placement, config.seed, bool(config.compile))
    if isinstance(section, OptimizerSection):
        if section.name == "adamw":
            return AdamW(parameters, groups, section, *rest)
        # With this scaling, one learning rate suits both Muon and the AdamW that trains the other parameters.
        return Muon(parameters, groups, section, *rest, {"adjust_lr_fn": "match_rms_adamw"})
    if not uses_muon(config) or placement.backend.is_static:
        return TorchOptimizer(parameters, groups, section)
    ours, options = as_section(_on_one_matrix(section).defaults)
    return Muon(parameters, groups, ours, *rest, options)


def check_optimizer(config: Config) -> None:
    """Refuses, before weights load, a `_component_` that is no optimizer or does not suit the groups or layout."""
    if not isinstance(config.optimizer, Component):
        return
    if any(
        getattr(parallel_of(config), axis) not in ("auto", 1) for axis in ("pipeline", "expert")
    ) and has_factored_state(config):
        raise UserError(
            f"The state of {config.optimizer} is not shaped like the weights, so parallel.pipeline and parallel.expert "
            "cannot shard it. Remove them, or use another optimizer."
        )
    decays = "weight_decay" in _on_one_matrix(config.optimizer).defaults
    if not decays and any(group.weight_decay is not None for group in optimizer_groups(config)):
        raise UserError(f"optimizer.groups sets weight_decay, which {config.optimizer} does not have.")
    if config.dtype == "bf16" and not (config.lora or uses_muon(config)):
        log.warning(f"{config.optimizer} rounds to the nearest bf16, which loses small updates. Use dtype=mixed.")


def has_factored_state(config: Config) -> bool:
    """Whether a `_component_` has state that is shaped differently from its weights, as Adafactor does."""
    if not isinstance(config.optimizer, Component) or uses_muon(config):
        return False
    optimizer = _on_one_matrix(config.optimizer)
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = torch.ones_like(weight)
    try:
        optimizer.step()
    except (TypeError, RuntimeError):  # it needs a closure or a particular device
        return True
    return any(isinstance(x, Tensor) and x.shape not in ((), weight.shape) for x in optimizer.state[weight].values())


def _on_one_matrix(component: Component) -> torch.optim.Optimizer:
    return build_torch_optimizer(component, [nn.Parameter(torch.zeros(2, 2))])


def build_torch_optimizer(component: Component, parameters: list[Any]) -> torch.optim.Optimizer:
    arguments = {key: value for key, value in component.arguments.items() if key != "groups"}
    try:
        optimizer = Component(component.path, arguments)(parameters)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"optimizer: {component.path} rejected its arguments: {error}") from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optimizer._component_ must build a torch optimizer, and {component.path} does not.")
    return optimizer
