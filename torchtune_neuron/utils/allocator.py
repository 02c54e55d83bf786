"""Makes glibc keep freed memory. By default it maps every large tensor anew, which costs a fault on each page."""

import ctypes
import os
import platform
from pathlib import Path

# The same settings as environment variables, for processes that have not started yet.
VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_ACCELERATORS = ("nvidia[0-9]*", "neuron[0-9]*", "accel*")


def keep_freed_memory() -> bool:
    """Applies the settings to this process, unless it already has a second thread. Returns whether it did."""
    threads = Path("/proc/self/task")
    if platform.libc_ver()[0] != "glibc" or not threads.is_dir() or len(os.listdir(threads)) > 1:
        return False
    # The device is not chosen yet, so look for any accelerator: its compiler's memory should go back to the system.
    if VARIABLES.keys() & os.environ.keys() or any(any(Path("/dev").glob(name)) for name in _ACCELERATORS):
        return False
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never
    return True
