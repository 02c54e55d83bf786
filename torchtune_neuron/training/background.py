"""Lets a checkpoint be written while training goes on: copies of its tensors on the host, and a thread."""

import os
import threading
from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from torchtune_neuron.backends import Backend, host_backend
from torchtune_neuron.checkpoint.weight_map import Shard

_MARGIN = 1.25


class HostCopies:
    """Buffers that serve every save, since new memory takes longer to touch than to fill."""

    def __init__(self, backend: Backend, reserve: int) -> None:
        """`reserve` is what a step may need of the host's memory beyond what is held between steps."""
        self._pins, self._reserve = backend.offloads_well, reserve
        self._buffers: dict[str, Tensor] = {}

    def has_room(self, size: int) -> bool:
        if self._buffers:
            return True
        available = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        within_limit = (host_backend().memory() or 0) - psutil.Process().memory_info().rss
        return _MARGIN * size + self._reserve < min(available, within_limit)

    def allocate(self, shards: dict[str, Shard]) -> None:
        """Makes and touches the buffers for these shards. It reads no values, so a step may run beside it."""
        for name, shard in shards.items():
            if shard.is_primary:
                self._buffer(name, shard.values).zero_()

    @torch.no_grad()
    def keep(self, name: str, shard: Shard) -> Shard:
        values = shard.values
        if not shard.is_primary:  # only its dtype is asked for
            return Shard(torch.empty(0, dtype=values.dtype), shard.region, is_primary=False)
        return Shard(self._buffer(name, values).copy_(values if self._pins else shard.to_host(values)), shard.region)

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        if name not in self._buffers:
            self._buffers[name] = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=self._pins)
        return self._buffers[name]


class Background:
    """Runs jobs one at a time in a thread, and raises its failure in the caller's."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def start(self, *jobs: Callable[[], None]) -> None:
        def run() -> None:
            try:
                for job in jobs:
                    job()
            except BaseException as error:
                self._failure = error

        self.wait()
        self._thread = threading.Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    def check(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()
