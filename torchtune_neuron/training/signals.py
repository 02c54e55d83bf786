"""SIGTERM and Ctrl-C ask a run to stop after its current pass."""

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
        """Notes SIGTERM and Ctrl-C, and lets the block go on. A second Ctrl-C stops at once."""
        if threading.current_thread() is not threading.main_thread():  # only there can handlers be set
            yield
            return
        previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def agree_to_stop(self) -> bool:
        """Whether any process has had a signal. Every process must ask at the same point."""
        return self._group.any(self.received is not None)[0]

    def _note(self, number: int, frame: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
