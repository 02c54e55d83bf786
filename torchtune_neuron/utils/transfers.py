"""Copies from the host to a device, which the host does not wait for unless that is unsafe there."""

import torch
from torch import Tensor

waited_for: set[str] = set()  # types of devices. A backend adds its own.


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.to(device, dtype or tensor.dtype, non_blocking=device.type not in waited_for)
