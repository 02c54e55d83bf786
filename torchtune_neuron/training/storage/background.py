"""Writes a checkpoint while training continues, from a thread and from copies of its tensors in host memory."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from torchtune_neuron.backends import Backend, host_backend
from torchtune_neuron.checkpoint.weight_map import Shard
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.pinned import pinned_bytes, try_to_pin

_MARGIN = 1.25


class HostCopies:
    """Host buffers that are reused by every save, because touching new memory takes longer than filling it."""

    def __init__(self, backend: Backend, reserve: int) -> None:
        """`reserve` is the host memory that a step may need on top of what is in use between steps."""
        self._may_pin, self._pins, self._reserve = backend.offloads_well, False, reserve
        self._buffers: dict[str, Tensor] = {}

    def can_hold(self, sizes: Sequence[int]) -> bool:
        """Returns whether buffers of these sizes fit. They will be pinned only if they also fit when pinned.

        torch rounds each pinned block up to a power of two, which can nearly double its size.
        """
        if self._buffers:
            return True
        self._pins = self._may_pin and self.has_room(sum(map(pinned_bytes, sizes)))
        return self._pins or self.has_room(sum(sizes))

    def has_room(self, size: int) -> bool:
        available = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        within_limit = (host_backend().memory() or 0) - psutil.Process().memory_info().rss
        return _MARGIN * size + self._reserve < min(available, within_limit)

    def allocate(self, shards: dict[str, Shard]) -> None:
        """Allocates and touches the buffers for these shards. It reads no values, so a step can run meanwhile."""
        for name, shard in shards.items():
            if shard.is_primary:
                self._buffer(name, shard.values).zero_()

    @torch.no_grad()
    def keep(self, name: str, shard: Shard) -> Shard:
        values = shard.values
        if not shard.is_primary:  # the writer needs only its dtype
            return Shard(torch.empty(0, dtype=values.dtype), shard.region, is_primary=False)
        source = values if self._may_pin else shard.to_host(values)
        return Shard(self._buffer(name, values).copy_(source), shard.region)

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        if name not in self._buffers and self._pins:
            if (pinned := try_to_pin(like.shape, like.dtype)) is None:
                self._pins = False
            else:
                self._buffers[name] = pinned
        if name not in self._buffers:
            self._buffers[name] = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        return self._buffers[name]


class Background:
    """Runs a write and its follow-up work in a thread, and raises any failure again in the calling thread."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._written = threading.Event()

    def start(self, *, write: Callable[[], None] = lambda: None, then: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
                self._written.set()
                then()
            except BaseException as error:
                self._failure = error
                self._written.set()

        self.wait()
        self._written.clear()
        self._thread = threading.Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    @contextmanager
    def finishing(self, *, holds_up_others: bool) -> Iterator[None]:
        """Waits for the thread when the block ends.

        If the block raises, that error is the one reported. With `holds_up_others`, other processes are waiting for
        this one, so it then waits only for the write and not for the follow-up work.
        """
        try:
            yield
        except Exception:
            if self._thread:
                (self._written.wait if holds_up_others else self._thread.join)()
            if self._failure:
                log.warning(str(self._failure))
            raise
        self.wait()

    def check(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()
