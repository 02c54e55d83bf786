"""Which slots and layers of a forward pass this process computes.

The classes here describe a single process that computes everything. Context and pipeline parallelism replace them with
subclasses.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.modules.mixer import Attend
from torchtune_neuron.modules.recurrent.paths import Paths
from torchtune_neuron.modules.target_logits import TargetLogits


class AllSlots:
    count = 1  # the number of processes that divide a forest's slots among them

    def own(self, x: Tensor) -> Tensor:
        """Returns this process's slots of `x`, [b, n, ...]."""
        return x

    def gathered(self, x: Tensor) -> Tensor:
        return x

    def mixing(self, attend: Attend, paths: Paths | None, rows: int) -> tuple[Attend, Any]:
        """Wraps `attend` and `paths`, which cover the whole forest, so that they accept this process's slots."""
        return attend, paths

    def logits(self, logits: TargetLogits) -> TargetLogits:
        return logits


class Stage:
    """A pipeline stage: some consecutive layers.

    Every stage but the first receives, and every stage but the last sends.
    """

    layers: Container[int] = range(2**31)
    is_first = is_last = True
    stream_shards = 1  # the number of shards that tensor parallelism splits the slots into between blocks

    def receive(self, into: Tensor) -> Tensor:
        raise NotImplementedError

    def send(self, tensors: list[Tensor]) -> None:
        raise NotImplementedError


class StandInLogits(TargetLogits):
    """All-zero logits for a stage without the output head, so that the loss function still returns its keys."""

    def _log_probs(self) -> Tensor:
        return torch.zeros_like(self.targets.weight)

    def _token_loss(self) -> Tensor:
        return self.targets.weight.new_zeros(())
