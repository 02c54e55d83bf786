"""Writes and removes model folders atomically. Removing a folder keeps any files that the user put into it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, STATE_FILE, RunFolder
from torchtune_neuron.utils.errors import TuneError
from torchtune_neuron.utils.host_group import HostGroup
from torchtune_neuron.utils.hub import LICENCE_FILES, PROCESSOR_FILES, TOKENIZER_FILES
from torchtune_neuron.utils.record_names import MODEL_RECORDS

_PARTIAL, _REMOVED = ".partial", ".removed"
_BYTES_AT_ONCE = 1 << 26
_OWN_FILES = (*MODEL_RECORDS, f"{RESUME_FOLDER}/{STATE_FILE}", "README.md", "recipe_state.pt")
_OWN_FILE_PATTERN = re.compile(
    rf"((adapter_|pytorch_)?model|{RESUME_FOLDER}/\w+)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    rf"|((adapter_|generation_)?config|{RESUME_FOLDER}/optimizer_scalars)\.json"
)


@contextmanager
def atomic_folder(folder: Path, group: HostGroup) -> Iterator[Path]:
    """Yields a hidden folder for all processes to fill, and then renames it to `folder`."""
    partial = folder.with_name(f".{folder.name}{_PARTIAL}")
    try:
        if group.is_disk_leader:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        group.barrier()
        yield partial
        group.barrier()
        complete_from_other_disks(partial, group)
        if group.is_disk_leader:
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            replaced = _hide(folder) if folder.exists() else None
            partial.rename(folder)
            _sync(folder.parent)
            if replaced:
                _discard(replaced, folder)
        group.barrier()
    except (OSError, TuneError) as error:
        if group.size == 1:  # other processes may still be writing, and would fail with a misleading error
            shutil.rmtree(partial, ignore_errors=True)
        if isinstance(error, TuneError):
            raise
        raise TuneError(
            f"Cannot write {folder}: {error.strerror or error}. Earlier checkpoints are untouched. "
            "To continue from the newest one, add resume_from_checkpoint=true."
        ) from None


def remove_folder(folder: Path) -> None:
    _discard(_hide(folder), folder)


def remove_leftovers(parent: Path) -> None:
    """Removes the hidden folders left by a process that failed or was killed while saving."""
    for hidden in sorted(parent.glob(".*")):
        name = hidden.stem.removeprefix(".")
        if not RunFolder.is_model_name(name):
            continue
        if hidden.suffix == _PARTIAL:
            shutil.rmtree(hidden, ignore_errors=True)
        elif hidden.suffix == _REMOVED and hidden.is_dir() and not hidden.is_symlink():
            _discard(hidden, parent / name)


def is_own_file(name: str) -> bool:
    """Whether this package writes a file of this name into a model or checkpoint folder."""
    copied = (*TOKENIZER_FILES, *LICENCE_FILES, *PROCESSOR_FILES)
    is_copied = any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in copied)
    return is_copied or name in _OWN_FILES or bool(_OWN_FILE_PATTERN.fullmatch(name))


def complete_from_other_disks(folder: Path, group: HostGroup) -> None:
    """Gives every disk a complete copy of `folder`, when the nodes do not share a file system.

    Each byte was written on one disk and is zero on the others, so a bitwise OR combines the copies.
    """
    if len(group.disk_leaders) == 1 or not group.is_disk_leader:
        return
    listings: list[Any] = [None] * len(group.disk_leaders)
    own = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    dist.all_gather_object(listings, own, group=group.disk_leader_group)
    for name in sorted({name for listing in listings for name in listing}):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
        size = max(listing.get(name, 0) for listing in listings)
        with (folder / name).open("r+b") as file:
            for start in range(0, size, _BYTES_AT_ONCE):
                block = torch.zeros(min(_BYTES_AT_ONCE, size - start), dtype=torch.uint8)
                file.seek(start)
                file.readinto(block.numpy().data)
                dist.all_reduce(block, dist.ReduceOp.BOR, group=group.disk_leader_group)
                file.seek(start)
                file.write(block.numpy().data)


def _hide(folder: Path) -> Path:
    """Renames a folder before it is deleted, so that a half-deleted folder is never mistaken for a checkpoint."""
    return folder.rename(folder.with_name(f".{folder.name}{_REMOVED}"))


def _discard(hidden: Path, home: Path) -> None:
    """Deletes a hidden folder, after moving the files that we did not write back to its original path, `home`."""
    for path in list(hidden.rglob("*")):
        name = path.relative_to(hidden).as_posix()
        if (path.is_symlink() or not path.is_dir()) and not is_own_file(name) and not os.path.lexists(home / name):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            path.rename(home / name)
    shutil.rmtree(hidden)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
