"""Apple's GPUs."""

from typing import Any

import torch

from torchtune_neuron.backends.backend import Backend
from torchtune_neuron.utils import transfers
from torchtune_neuron.utils.errors import UserError


class MPS(Backend):
    name = "mps"
    process_group = "gloo"
    ray_resource = "CPU"  # Ray has no resource for MPS, so its workers compute on the CPU
    has_own_memory = False
    has_fused_adamw = False  # before torch 2.13 it ignores `grad_scale`, which is how gradients are clipped
    trains_in_fp16 = False
    largest_useful_pass = 2048  # attention uses a dense mask
    if_absent = (
        "torch finds no Apple GPU. It needs a Mac with Apple silicon, and an arm64 Python with: pip install torch . "
        "Or use the CPU: set device=cpu in a config, or pass --device cpu."
    )
    _peak = 0

    def local_devices(self) -> int:
        return int(torch.backends.mps.is_available())

    def auto_dtype(self) -> str:
        return "fp32" if self.local_devices() and not torch.backends.mps.is_macos_or_newer(14, 0) else "bf16"

    def memory(self) -> int | None:
        return torch.mps.recommended_max_memory() if self.local_devices() else None

    def peak_memory(self) -> int:
        """Returns the most memory that the driver reported at any call of this method. MPS has no peak counter."""
        self._peak = max(self._peak, torch.mps.driver_allocated_memory())
        return self._peak

    def start(self, *, with_process_group: bool, **rendezvous: Any) -> None:
        if with_process_group:
            raise UserError("device=mps supports only one process. Run without torchrun's flags.")
        super().start(with_process_group=False)
        # A non-blocking copy can read a source that was already freed (pytorch#189690).
        transfers.waited_for.add(self.device.type)
