"""Makes glibc reuse freed memory. By default it maps every large tensor anew, which costs a fault on each page.

`mallopt` could change that, but it is not safe once a second thread exists, as in any notebook. So we make one very
large free gap in the heap, which `malloc` uses before it maps anything. glibc gives back only the end of the heap, so a
block that is never freed stands behind the gap. The gap's pages take no memory until they are written.
"""

import ctypes
import mmap
import platform
import resource
from functools import cache
from pathlib import Path

# Once glibc has unmapped a block of under 32 MiB, it takes later blocks of that size from the heap.
_BLOCK = 31 << 20
_LARGEST_GAP = 64 << 30
_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")


@cache
def keep_freed_memory(size: int) -> None:
    """Makes the process reuse up to `size` freed bytes, in huge pages, for what its main thread allocates."""
    if not (libc := _glibc()) or _addresses_are_limited():
        return
    libc.free(libc.malloc(_BLOCK))
    blocks = sorted(filter(None, (libc.malloc(_BLOCK) for _ in range(min(size, _LARGEST_GAP) // _BLOCK))))
    for block in blocks[:-1]:
        libc.madvise(block - block % mmap.PAGESIZE, _BLOCK + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
        libc.free(block)


def return_freed_memory() -> None:
    """Gives the freed pages back to the operating system. The gap stays, and is used again."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _addresses_are_limited() -> bool:
    """Whether pages that are never written count against a limit, as they do on some clusters."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    is_strict = _OVERCOMMIT.is_file() and _OVERCOMMIT.read_text().strip() == "2"
    return is_strict or any(limit != resource.RLIM_INFINITY for limit in limits)


@cache
def _glibc() -> ctypes.CDLL | None:
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
