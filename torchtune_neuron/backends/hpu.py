"""Intel Gaudi, in its eager mode."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torchtune_neuron.backends.backend import Backend, set_defaults
from torchtune_neuron.utils.compiling import compiled

_BRIDGE = "habana_frameworks"


class HPU(Backend):
    name = "hpu"
    process_group = "hccl"
    ray_resource = "HPU"
    is_static = compiles_by_default = True
    averages_in_collectives = replays_dropout = False
    largest_useful_pass = 4096  # attention uses a dense mask
    reserved_bytes = 4 << 30
    if_absent = (
        "no Gaudi device was found. Install Intel's Gaudi software, with its habana-torch-plugin and the matching "
        "torch (https://docs.habana.ai), or use Intel's container."
    )

    def local_devices(self) -> int:
        if not find_spec(_BRIDGE):
            return 0
        return runtime.device_count() if (runtime := self._runtime()).is_available() else 0

    def auto_dtype(self) -> str:
        return "mixed"

    def memory(self) -> int | None:
        return self._runtime().memory_stats().get("Limit") if hasattr(self, "device") else None

    def peak_memory(self) -> int:
        return self._runtime().max_memory_allocated()

    def early_environment(self) -> dict[str, str]:
        return {"PT_HPU_LAZY_MODE": "0", "PT_ENABLE_INT64_SUPPORT": "1"}  # the lazy mode has no DTensor

    def start(self, *, with_process_group: bool, **rendezvous: Any) -> None:
        self._runtime()
        if with_process_group:  # this import picks the device by LOCAL_RANK
            import_module(f"{_BRIDGE}.torch.distributed.hccl")
        super().start(with_process_group=with_process_group, **rendezvous)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function, backend="hpu_backend", dynamic=False)

    def _runtime(self) -> Any:
        set_defaults(**self.early_environment())  # the bridge reads these as it is imported
        import_module(f"{_BRIDGE}.torch.core")
        return import_module(f"{_BRIDGE}.torch.hpu")
