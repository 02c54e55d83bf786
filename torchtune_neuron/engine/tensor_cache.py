"""Tensors on disk, within a budget that all processes and runs share. A damaged or missing file is only a miss."""

import os
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.files import make_private

_CHECKSUM_BYTES = 4
_LOCK_SECONDS = 60
_LEAST_FREE = 1 << 30


class TensorCache:
    """Each file is a tensor's bytes, and then their CRC-32. Its name must determine its values, shape and dtype.

    To make room, it deletes the least recently used files, but none that was used since it was created: epochs read
    their images in a cycle, so every such file would be deleted before its next use. It then stops adding files.
    """

    def __init__(self, folder: Path, budget: int) -> None:
        self._folder, self._budget, self._created = folder, budget, time.time_ns()
        self._size_file = folder / "size"  # of all the tensors. It is raised first, so a crash never leaves it too low
        self._old_files: list[Path] | None = None  # the next to delete is last
        self._is_full = False
        self.reserved = 0  # bytes of the disk that the run needs for its own files

    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        path, tensor = self._folder / f"{name}.bin", torch.empty(shape, dtype=dtype)
        content = _bytes_of(tensor)
        try:
            with path.open("rb") as file:
                is_whole = file.readinto(content) == content.nbytes and file.read() == _checksum(content)
            _touch(path)
        except OSError:
            return None
        return tensor if is_whole else None

    def put(self, name: str, tensor: Tensor) -> None:
        if self._is_full:
            return
        content = _bytes_of(tensor.cpu().contiguous())
        try:
            make_private(self._folder)
            with FileLock(self._folder / "lock", timeout=_LOCK_SECONDS):
                self._write(self._folder / f"{name}.bin", content)
        except OSError as error:  # which includes the lock's timeout
            self._stop(f"{self._folder} cannot be written to ({error.strerror or error})")

    def _write(self, path: Path, content: memoryview) -> None:
        size = content.nbytes + _CHECKSUM_BYTES
        used = self._after_making_room(self._used() + size - _size_of(path))
        if used > self._budget:
            self._size_file.write_text(str(used - size + _size_of(path)))
            self._stop(f"the cache has reached vision.cache_gib={self._budget / 2**30:g}")
        elif shutil.disk_usage(self._folder).free - size < self.reserved + _LEAST_FREE:
            self._stop(f"the disk of {self._folder} has no space to spare")
        else:
            self._size_file.write_text(str(used))
            with path.open("wb") as file:
                file.write(content)
                file.write(_checksum(content))
            _touch(path)

    def _used(self) -> int:
        """Returns the size of all the files. A process measures it at its first write, and afterwards reads it."""
        if self._old_files is not None:
            with suppress(OSError, ValueError):
                return int(self._size_file.read_text())
        stats = {path: path.stat() for path in self._folder.glob("*.bin")}
        self._old_files = sorted(stats, key=lambda path: -stats[path].st_mtime_ns)
        return sum(stat.st_size for stat in stats.values())

    def _after_making_room(self, needed: int) -> int:
        while needed > self._budget and self._old_files:
            with suppress(FileNotFoundError):  # another process deleted it
                path = self._old_files.pop()
                if (stat := path.stat()).st_mtime_ns < self._created:
                    path.unlink()
                    needed -= stat.st_size
        return needed

    def _stop(self, reason: str) -> None:
        self._is_full = True
        log.info(f"The vision tower will run again whenever a further image is used, because {reason}.")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _checksum(content: memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _touch(path: Path) -> None:
    """Marks a file as used now, by this process's clock. The file system's own is coarser, or another machine's."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)
