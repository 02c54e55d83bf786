"""One backend for each kind of device. Other packages ask the backend, and never test for a device by name."""

import os

import torch

from torchtune_neuron.backends.backend import Backend
from torchtune_neuron.backends.cpu import CPU
from torchtune_neuron.backends.cuda import CUDA
from torchtune_neuron.backends.hpu import HPU
from torchtune_neuron.backends.mps import MPS
from torchtune_neuron.backends.neuron import Neuron
from torchtune_neuron.backends.plain import with_plain_kernels
from torchtune_neuron.backends.xla import XLA
from torchtune_neuron.backends.xpu import XPU
from torchtune_neuron.utils.compiling import PLAIN_KERNELS
from torchtune_neuron.utils.errors import UserError, suggest

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (CPU, CUDA, Neuron, XLA, MPS, XPU, HPU)}


def backend_for(device: str) -> Backend:
    """Returns the backend for `device`. It does not start the device, so `tune plan` works without one."""
    if device not in ("auto", *BACKENDS):
        raise UserError(f"There is no device '{device}'. {suggest(str(device), ['auto', *BACKENDS])}")
    if device == "auto":
        names = ["neuron", "hpu", "xpu"]
        if "RANK" not in os.environ:  # several processes on a Mac use its CPU, since MPS serves only one
            names.append("mps")
        present = (name for name in names if BACKENDS[name]().local_devices())
        device = "cuda" if torch.cuda.is_available() else next(present, "cpu")
    backend = BACKENDS[device]()
    return with_plain_kernels(backend) if os.environ.get(PLAIN_KERNELS) == "1" and device != "cpu" else backend


def host_backend() -> Backend:
    return CPU()


def likeliest_backend() -> Backend:
    """Returns the backend of `device=auto`, except that it prefers an installed XLA to the CPU."""
    found = backend_for("auto")
    return XLA() if isinstance(found, CPU) and XLA().local_devices() else found


def backend_of_ray(resources: dict[str, float], asked: Backend) -> Backend:
    """Returns the backend for Ray workers with these resources. Ray calls the GPUs of every vendor "GPU"."""
    kinds = (Neuron, HPU, XPU if isinstance(asked, XPU) else CUDA)
    return next((kind for kind in kinds if resources.get(kind.ray_resource)), CPU)()
