"""The share of a forward pass that one process computes: here all of it. Placements give a model subclasses."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.modules.mixer import Attend
from torchtune_neuron.modules.recurrent.paths import Paths
from torchtune_neuron.modules.target_logits import TargetLogits


class AllSlots:
    count = 1  # of the processes that share a forest's slots

    def own(self, x: Tensor) -> Tensor:
        """This process's slots of `x`, [b, n, ...]."""
        return x

    def gathered(self, x: Tensor) -> Tensor:
        return x

    def mixing(self, attend: Attend, paths: Paths | None, rows: int) -> tuple[Attend, Any]:
        """Makes mixers over whole forests work on this process's slots."""
        return attend, paths

    def logits(self, logits: TargetLogits) -> TargetLogits:
        return logits


class Stage:
    """Some consecutive layers. Only a stage that is not the first receives, and only one that is not the last sends."""

    layers: Container[int] = range(2**31)
    is_first = is_last = True
    stream_shards = 1  # into which tensor parallelism cuts the slots between blocks

    def receive(self, into: Tensor) -> Tensor:
        raise NotImplementedError

    def send(self, tensors: list[Tensor]) -> None:
        raise NotImplementedError


class StandInLogits(TargetLogits):
    """Logits of zero, for a stage without the head, so that an objective still returns its keys."""

    def _log_probs(self) -> Tensor:
        return torch.zeros_like(self.targets.weight)

    def _token_loss(self) -> Tensor:
        return self.targets.weight.new_zeros(())
