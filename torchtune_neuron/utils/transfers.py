"""Copies tensors from the host to a device, without blocking where the device makes that safe."""

import torch
from torch import Tensor

waited_for: set[str] = set()  # the device types on which copies must block. A backend adds its own type.


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(device, dtype or tensor.dtype, non_blocking=device.type not in waited_for)
