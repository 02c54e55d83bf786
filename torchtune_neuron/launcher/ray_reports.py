"""Passes a worker's metrics to Ray Train, no more often than Ray collects them."""

import math
import time
from collections.abc import Callable
from typing import Any

_SECONDS_BETWEEN = 5.0  # Ray collects one report every 2 seconds, and a report that comes sooner blocks the worker


class PacedReports:
    """Reports the latest step's metrics every few seconds.

    Every worker must report the same lines, so only the first worker's clock counts. `broadcast` returns that worker's
    argument in all of them. It waits for the others too, so it is called only when a report may be due.
    """

    def __init__(
        self,
        report: Callable[[dict[str, Any]], None],
        broadcast: Callable[[int], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._report, self._broadcast, self._clock = report, broadcast, clock
        self._latest: dict[str, Any] = {}
        self._reported_at = -math.inf
        self._lines = self._next_look = 0  # both counted from the last report

    def add(self, values: dict[str, Any]) -> None:
        self._latest = self._latest | values if self._latest.get("step") == values["step"] else dict(values)
        self._lines += 1
        if self._lines < self._next_look:
            return
        if lines_to_wait := self._broadcast(self._lines_until_due()):
            self._next_look = self._lines + lines_to_wait
        else:
            self.flush()

    def flush(self) -> None:
        """Reports the latest metrics, unless they have been reported."""
        if self._lines:
            self._report(self._latest)
            self._reported_at, self._lines, self._next_look = self._clock(), 0, 0

    def _lines_until_due(self) -> int:
        elapsed = self._clock() - self._reported_at
        if elapsed >= _SECONDS_BETWEEN:
            return 0
        if elapsed < _SECONDS_BETWEEN / 2:  # too early to know the pace, since lines can come in bursts
            return self._lines
        return math.ceil(self._lines * (_SECONDS_BETWEEN - elapsed) / elapsed)
