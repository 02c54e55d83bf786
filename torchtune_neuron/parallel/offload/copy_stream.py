"""Copies between the host and a GPU, on a stream of their own so that they overlap with computation."""

from collections.abc import Sequence

import torch
from torch import Tensor


class CopyStream:
    """Runs copies in the order in which they were started.

    The GPU's tensors are all allocated and freed on the computing stream, whose allocator reuses freed memory at once.
    Two rules make that safe. A copy starts only after the computation that was queued before it, which may still use
    the memory's previous tensor. And a copy's tensors are kept alive until the computing stream has waited for it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._runtime = device, torch.get_device_module(device)
        self._stream = self._runtime.Stream(device)
        self._running: list[tuple[Tensor, Tensor]] = []

    def start(self, copies: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Starts copies, each given as its target and its source."""
        if not copies:
            return
        self._running += copies
        self._stream.wait_stream(self._runtime.current_stream(self._device))
        with self._runtime.stream(self._stream):
            for target, source in copies:
                # Through `data`, autograd does not see a refilled weight as one that was modified in place.
                target.data.copy_(source.data, non_blocking=True)

    def wait(self) -> None:
        """Makes later computation on the GPU wait for every copy that was started. The host does not wait."""
        if self._running:
            self._runtime.current_stream(self._device).wait_stream(self._stream)
            self._running = []

    def synchronize(self) -> None:
        """Makes the host wait for every copy. Only after this may it read or write the host's side of one."""
        self._stream.synchronize()
        self._running = []
