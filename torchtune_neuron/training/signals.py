"""Turns SIGTERM and Ctrl-C into a request to stop the run after its current pass."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchtune_neuron.utils.host_group import HostGroup


class Signals:
    def __init__(self, group: HostGroup) -> None:
        self._group = group
        self.received: int | None = None

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Records SIGTERM and Ctrl-C without interrupting the block. A second Ctrl-C interrupts it at once."""
        if threading.current_thread() is not threading.main_thread():  # only the main thread can set handlers
            yield
            return
        previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def agree_to_stop(self) -> bool:
        """Returns whether any process has received a signal. Every process must call this at the same point."""
        return self._group.any(self.received is not None)[0]

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
