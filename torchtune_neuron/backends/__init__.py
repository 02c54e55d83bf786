"""The only code that names a device."""

import os

import torch

from torchtune_neuron.backends.backend import Backend
from torchtune_neuron.backends.cpu import CPU
from torchtune_neuron.backends.cuda import CUDA
from torchtune_neuron.backends.hpu import HPU
from torchtune_neuron.backends.mps import MPS
from torchtune_neuron.backends.neuron import Neuron
from torchtune_neuron.backends.xla import XLA
from torchtune_neuron.backends.xpu import XPU
from torchtune_neuron.utils.errors import UserError, suggest

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (CPU, CUDA, Neuron, XLA, MPS, XPU, HPU)}


def backend_for(device: str) -> Backend:
    """The backend of that name, or of this machine. It touches no device, so an absent one can be planned for."""
    if device not in ("auto", *BACKENDS):
        raise UserError(f"There is no device '{device}'. {suggest(str(device), ['auto', *BACKENDS])}")
    if device == "auto":
        # Several processes on a Mac share its CPU.
        others = (BACKENDS[name]() for name in ("neuron", "hpu", "xpu", *["mps"] * ("RANK" not in os.environ)))
        device = "cuda" if torch.cuda.is_available() else next((x.name for x in others if x.local_devices()), "cpu")
    return BACKENDS[device]()


def host_backend() -> Backend:
    return CPU()


def likeliest_backend() -> Backend:
    """As `auto`, but it also takes a device that only a recipe of its own would use."""
    found = backend_for("auto")
    return XLA() if isinstance(found, CPU) and XLA().local_devices() else found


def backend_of_ray(resources: dict[str, float], asked: Backend) -> Backend:
    """The backend of Ray workers that have these resources each. Ray calls every maker's GPU the same."""
    kinds = (Neuron, HPU, XPU if isinstance(asked, XPU) else CUDA)
    return next((kind for kind in kinds if resources.get(kind.ray_resource)), CPU)()
