"""What this process may use of the host that it offloads to: memory and cores."""

import os
import socket
from pathlib import Path

import psutil
import torch

from torchtune_neuron.backends import host_backend
from torchtune_neuron.utils.host_group import HostGroup

_CONTAINER_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def host_memory(group: HostGroup) -> int | None:
    """Returns one process's share of the memory, on the host where that is smallest."""
    return min(filter(None, group.gather(host_backend().memory())), default=None)


def use_host_cores(group: HostGroup) -> None:
    """Gives the optimizer this process's share of the cores. torchrun and Ray start each worker with one thread."""
    host, own = socket.gethostname(), set(psutil.Process().cpu_affinity())
    neighbours = [cores for name, cores in group.gather((host, own)) if name == host]
    if "LOCAL_WORLD_SIZE" in os.environ and torch.get_num_threads() == 1:
        rivals = [cores for cores in neighbours if cores & own]  # a launcher may bind each process to some cores
        torch.set_num_threads(max(1, min(len(own) // len(rivals), _cores() // len(neighbours))))


def _cores() -> int:
    """Returns the number of physical cores, or a container's quota if that is lower."""
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    quota, period = _CONTAINER_QUOTA.read_text().split() if _CONTAINER_QUOTA.is_file() else ("max", "")
    return min(cores, int(quota) // int(period)) if quota.isdecimal() else cores
