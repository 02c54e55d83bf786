"""Finds which processes of a run see the same output folder."""

import secrets
from pathlib import Path

from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.host_group import HostGroup


def with_disk_leaders(group: HostGroup, folder: Path) -> HostGroup:
    """Returns a group that knows its disk leaders: the lowest rank on each separate disk that `folder` is on."""
    if group.process_group is None:
        return group
    prefix = f".disk-{group.broadcast(secrets.token_hex(4))}-"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (mark := folder / f"{prefix}{group.rank}").touch()
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}.") from None
    group.barrier()
    first = min(int(file.name.removeprefix(prefix)) for file in folder.glob(f"{prefix}*"))
    disk_leaders = tuple(sorted(set(group.gather(first))))
    mark.unlink()
    return group.twin(disk_leaders) if len(disk_leaders) > 1 else group
