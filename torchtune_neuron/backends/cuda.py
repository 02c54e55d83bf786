"""NVIDIA's GPUs, and AMD's, which torch's ROCm build also calls `cuda`."""

import os
import platform
from typing import Any

import torch
from torch import nn

from torchtune_neuron.backends.backend import set_defaults
from torchtune_neuron.backends.gpu import GPU
from torchtune_neuron.config.schema import HardwareSection
from torchtune_neuron.modules.experts.stacked import StackedLinear
from torchtune_neuron.modules.mlp import GatedMLP
from torchtune_neuron.modules.tuned.experts import TritonStackedLinear
from torchtune_neuron.modules.tuned.mlp import TritonGatedMLP

_AMPERE, _HOPPER = 8.0, 9.0


class CUDA(GPU):
    name = "cuda"
    process_group = "cpu:gloo,cuda:nccl"
    if_absent = (
        "torch finds no GPU. Check `nvidia-smi`, and install a CUDA build: pip install --force-reinstall torch. "
        "For an AMD GPU, install the ROCm build that pytorch.org lists. "
        "Or use the CPU: set device=cpu in a config, or pass --device cpu."
    )
    _planned_capability: float | None = None

    @property
    def capability(self) -> float:
        """The compute capability: of the GPU once started, and before that of the profile or this machine's GPU."""
        if self._planned_capability and not hasattr(self, "device"):
            return self._planned_capability
        return float("{}.{}".format(*torch.cuda.get_device_capability())) if torch.cuda.is_available() else _AMPERE

    @property
    def tile_capability(self) -> float | None:
        return (
            None if torch.version.hip else self.capability
        )  # under ROCm, `capability` is the gfx generation, 9 or more

    @property
    def encoding_device(self) -> torch.device:
        return self.device

    def has_fp8(self) -> bool:
        return (self.tile_capability or 0) >= _HOPPER

    def tuned_classes(self, *, is_compiled: bool) -> dict[type[nn.Module], type[nn.Module]]:
        classes = super().tuned_classes(is_compiled=is_compiled)
        if (self.tile_capability or 0) >= _AMPERE:  # Triton does not use an older GPU's tensor cores
            classes[StackedLinear] = TritonStackedLinear
            if is_compiled:
                classes[GatedMLP] = TritonGatedMLP
        return classes

    def plan_for(self, hardware: HardwareSection) -> None:
        self._planned_capability = hardware.capability

    def local_devices(self) -> int:
        return torch.cuda.device_count()

    def auto_dtype(self) -> str:
        return "fp16" if self.capability < _AMPERE else "bf16"

    def memory(self) -> int | None:
        return torch.cuda.mem_get_info()[1] if self.local_devices() else None

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated()

    def configure_environment(self, processes: int) -> None:
        # This setting has crashed under ROCm, and under WSL with drivers before R615 (pytorch#192330).
        is_wsl = "microsoft" in platform.release().lower()
        if not ("PYTORCH_ALLOC_CONF" in os.environ or torch.version.hip or is_wsl):
            set_defaults(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")  # passes differ in size

    def start(self, *, with_process_group: bool, **rendezvous: Any) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN builds a plan for each new length
        super().start(with_process_group=with_process_group, **rendezvous)
