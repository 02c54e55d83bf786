"""Intel's GPUs."""

import torch

from torchtune_neuron.backends.gpu import GPU


class XPU(GPU):
    name = "xpu"
    process_group = "cpu:gloo,xpu:xccl"
    trains_in_fp16 = False  # only CUDA has the fp16 matmul with an fp32 result
    if_absent = (
        "torch finds no Intel GPU. Install Intel's driver, and torch's XPU build: "
        "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/xpu . IPEX is not needed."
    )

    def local_devices(self) -> int:
        return torch.xpu.device_count() if torch.xpu.is_available() else 0

    def auto_dtype(self) -> str:
        return "bf16"

    def memory(self) -> int | None:
        return torch.xpu.get_device_properties().total_memory if self.local_devices() else None

    def peak_memory(self) -> int:
        return torch.accelerator.max_memory_allocated()
