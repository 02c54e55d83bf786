"""AWS Trainium 2 and 3, through the native `neuron` device of torch-neuronx."""

import os
from collections.abc import Callable
from typing import Any

import torch

from torchtune_neuron.backends.backend import Backend, set_defaults
from torchtune_neuron.forest import Forest
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.attention.layer import Attend
from torchtune_neuron.modules.attention.runs import RunAttention
from torchtune_neuron.utils.compiling import compiled
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import cache_dir

NEURON_INDEX = "https://pip.repos.neuron.amazonaws.com"
EFA_SETTINGS = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}


def configure_efa(processes: int) -> None:
    """Sends collectives between nodes over AWS's Elastic Fabric Adapter."""
    if int(os.environ.get("WORLD_SIZE", 1)) > int(os.environ.get("LOCAL_WORLD_SIZE", processes)):
        set_defaults(**EFA_SETTINGS)


def visible_cores(present: int) -> int:
    """Returns how many cores this process may use. NEURON_RT_VISIBLE_CORES overrides NEURON_RT_NUM_CORES."""
    listed, number = (os.environ.get(f"NEURON_RT_{name}_CORES", "").strip() for name in ("VISIBLE", "NUM"))
    try:
        spans = [[int(end) for end in span.split("-")] for span in listed.split(",") if span]
        return min(present, sum(span[-1] - span[0] + 1 for span in spans) or int(number or present))
    except ValueError:
        raise UserError(
            "NEURON_RT_VISIBLE_CORES must be a list such as 0-3,8, and NEURON_RT_NUM_CORES must be a number."
        ) from None


class Neuron(Backend):
    name = "neuron"
    process_group = "neuron"
    ray_resource = "neuron_cores"
    is_static = has_static_flash = True
    compiles_by_default = True
    replays_dropout = False
    largest_useful_pass = 8192
    reserved_bytes = 2 << 30
    if_absent = (
        "torch has no `neuron` device. On a Trn2 or Trn3 instance, with Python 3.12 or later, run: "
        f"pip install '.[neuron]' --extra-index-url {NEURON_INDEX} . Trn1 needs the full_finetune_xla recipe."
    )

    def local_devices(self) -> int:
        # torch loads torch-neuronx itself. Counting does not start the runtime.
        is_here = hasattr(torch, "neuron") and _runtime().is_available()
        return visible_cores(_runtime().device_count()) if is_here else 0

    def auto_dtype(self) -> str:
        return "mixed"  # fp32 master weights, as in AWS's own recipes

    def memory(self) -> int | None:
        return _runtime().get_device_properties().total_memory if hasattr(self, "device") else None

    def peak_memory(self) -> int:
        return _runtime().max_memory_allocated()

    def configure_environment(self, processes: int) -> None:
        set_defaults(**_caches())
        configure_efa(processes)

    def early_environment(self) -> dict[str, str]:
        return EFA_SETTINGS | _caches()

    def program_cache(self) -> str | None:
        return os.environ.get("TORCH_NEURONX_NEFF_CACHE_DIR")

    def flash_attention(self, forest: Forest, calls: int, *models: Architecture) -> Attend:
        from torchtune_neuron.backends.nki_kernels import KERNELS

        windows = [window for model in models for window in model.windows]
        return RunAttention(forest.positions, calls, windows, KERNELS, self.device)

    def start(self, *, with_process_group: bool, **rendezvous: Any) -> None:
        # The process group picks this process's core and starts the runtime, so it must come first.
        if with_process_group:
            torch.distributed.init_process_group(self.process_group, **rendezvous)
        self.device = torch.device(self.name, _runtime().current_device())

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function, backend="neuron", dynamic=False)

    def fallbacks(self) -> list[str]:
        import torch_neuronx

        return sorted(set(torch_neuronx.get_fallback_ops()))


def _caches() -> dict[str, str]:
    """Moves the compiler's caches out of the temporary folder. Its lock files must be local, so they stay there."""
    return {f"TORCH_NEURONX_{kind.upper()}_CACHE_DIR": str(cache_dir() / "neuron" / kind) for kind in ("neff", "hlo")}


def _runtime() -> Any:
    return torch.neuron  # type: ignore[attr-defined]
