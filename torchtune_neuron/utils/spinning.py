"""Stops torch's threads from spinning while other programs need the cores.

Between operators, an OpenMP thread spins for milliseconds before it sleeps. That is fastest on a quiet machine. On a
busy one it spends its share of a core on waiting for a thread that has no core. `OMP_WAIT_POLICY` is read only when
torch is imported. But libgomp, torch's OpenMP on Linux, barely spins while it has more threads than there are cores. So
we keep a team of sleeping threads for as long as the machine is busy. They get no work, so results stay the same.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

import psutil
import torch

_SECONDS_BETWEEN_CHECKS = 0.5
_TOLERATED_CORES = 0.25  # how far the demand may exceed the cores


@cache
def yield_to_other_programs() -> None:
    """Starts watching the machine's load, unless there is nothing to gain or the user has chosen how threads wait."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if sys.platform == "linux" and torch.get_num_threads() > 1 and not is_chosen and _gomp_parallel():
        threading.Thread(target=follow, args=(_shortages(torch.get_num_threads()),), daemon=True).start()


def follow(shortages: Iterator[bool]) -> None:
    """Keeps a sleeping team from each true value until the next false one."""
    for is_short in shortages:
        if is_short:
            # libgomp ends a team only when the thread that started it ends.
            (owner := threading.Thread(target=_keep_team, args=(shortages,), daemon=True)).start()
            owner.join()


def _keep_team(shortages: Iterator[bool]) -> None:
    _gomp_parallel()(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)  # any harmless function
    all(shortages)


def _shortages(threads: int) -> Iterator[bool]:
    """Yields, twice a second, whether we are computing while other programs leave our threads too few cores."""
    cores = os.sched_getaffinity(0)
    before = _clocks(cores)
    while True:
        time.sleep(_SECONDS_BETWEEN_CHECKS)
        now = _clocks(cores)
        wall, ours, everyones = (new - old for new, old in zip(now, before, strict=True))
        before = now
        yield ours > _TOLERATED_CORES * wall and threads + (everyones - ours) / wall > len(cores) + _TOLERATED_CORES


def _clocks(cores: set[int]) -> tuple[float, float, float]:
    """Returns the wall time, this process's CPU time, and the time that all processes have used on these cores."""
    used = sum(each.user + each.system for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return time.monotonic(), time.process_time(), used


def _gomp_parallel() -> Any:
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
