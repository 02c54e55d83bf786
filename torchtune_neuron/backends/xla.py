"""torch_xla 2.9: TPUs, and Trainium 1."""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.backends.backend import Backend, Strategy, set_defaults
from torchtune_neuron.backends.neuron import NEURON_INDEX, configure_efa, visible_cores
from torchtune_neuron.config.schema import HardwareSection
from torchtune_neuron.modules import Linear
from torchtune_neuron.utils.files import cache_dir

_CORES_ON_A_CHIP = 2  # of Trainium 1
# Without the last flag, the -inf in attention's scores becomes NaN in a transpose.
_COMPILER_FLAGS = ("--model-type=transformer", "--distribution-strategy=llm-training", "--enable-saturate-infinity")


class XLA(Backend):
    name = "xla"
    process_group = "xla"
    ray_resource = "TPU"
    runs_on_ray = False
    is_static = True
    keeps_gradients = True  # otherwise a step's first pass would compile to a different program than its second
    largest_useful_pass = 8192
    reserved_bytes = 2 << 30
    if_absent = (
        "torch_xla is not installed. In a separate environment, run: pip install '.[xla]' . "
        f"For a TPU add 'torch_xla[tpu]==2.9.0'; for Trn1 add 'torch-neuronx==2.9.*' --extra-index-url {NEURON_INDEX} ."
    )

    def local_devices(self) -> int:
        return self.default_processes() if find_spec("torch_xla") else 0

    def default_processes(self) -> int:
        """Returns the number of Trainium cores. Elsewhere it is 1, since one process drives every device by SPMD."""
        return visible_cores(_CORES_ON_A_CHIP * _trainium_chips()) or 1

    def auto_dtype(self) -> str:
        return "mixed"

    def memory(self) -> int | None:
        return self._memory_info().get("bytes_limit")

    def peak_memory(self) -> int:
        return self._memory_info().get("peak_bytes_used", 0)

    def configure_environment(self, processes: int) -> None:
        # torch_xla would otherwise compile 0 and 1 as constants, and recompile when the learning rate equals one.
        set_defaults(XLA_NO_SPECIAL_SCALARS="1", XLA_DISABLE_FUNCTIONALIZATION="1")
        if _trainium_chips():
            set_defaults(NEURON_COMPILE_CACHE_URL=str(cache_dir() / "neuron" / "xla"), MALLOC_ARENA_MAX="64")
            own = os.environ.get("NEURON_CC_FLAGS", "")
            lacking = [flag for flag in _COMPILER_FLAGS if flag.partition("=")[0] not in re.split(r"[=\s]", own)]
            os.environ["NEURON_CC_FLAGS"] = " ".join([own, *lacking]).strip()
            configure_efa(processes)

    def program_cache(self) -> str | None:
        own = re.search(r"--cache_dir[= ](\S+)", os.environ.get("NEURON_CC_FLAGS", ""))
        return own[1] if own else os.environ.get("NEURON_COMPILE_CACHE_URL")

    def start(self, *, with_process_group: bool, **rendezvous: Any) -> None:
        import torch_xla
        import torch_xla.distributed.xla_backend
        import torch_xla.runtime

        if with_process_group:
            torch.distributed.init_process_group(self.process_group, init_method="xla://")
        elif not torch.distributed.is_initialized():
            torch_xla.runtime.use_spmd()
            if torch_xla.runtime.process_count() > 1:  # this group carries only messages between the hosts
                torch.distributed.init_process_group("gloo", init_method="xla://")
        self.device = torch_xla.device()

    def strategy(self, *, has_process_group: bool) -> Strategy:
        return "zero1" if has_process_group and torch.distributed.get_backend() == self.process_group else "spmd"

    def planned_strategy(self, hardware: HardwareSection, devices: int) -> Strategy:
        return "spmd" if hardware.spmd else "zero1"

    def adapt(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, Linear):
                module.splits_by_offsets = True  # `split` gives wrong values (pytorch/xla#8640)

    def devices_in_process(self) -> int:
        import torch_xla.runtime

        return torch_xla.runtime.global_runtime_device_count()

    def has_tuned_kernels(self, *, is_compiled: bool) -> bool:
        return False

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function  # XLA compiles every program anyway

    def recompute(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Recomputes `function` in backward, behind a barrier that keeps the compiler from merging the two calls."""
        from torch_xla.utils.checkpoint import checkpoint

        if not torch.is_grad_enabled():
            return function(*arguments)
        block, x, *rest = arguments
        # This checkpoint computes the weights' gradients only if an input requires a gradient.
        return checkpoint(function, block, x if x.requires_grad else x.detach().requires_grad_(), *rest)

    def seed(self, seed: int) -> None:
        import torch_xla

        torch_xla.manual_seed(seed % 2**31)

    def flush(self) -> None:
        import torch_xla

        torch_xla.sync()

    @property
    def only_traces(self) -> bool:
        return os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0")  # set by neuron_parallel_compile

    def compilations(self) -> int:
        from torch_xla.debug import metrics

        return (metrics.metric_data("CompileTime") or (0,))[0]

    def fallbacks(self) -> list[str]:
        from torch_xla.debug import metrics

        return sorted(metrics.executed_fallback_ops())

    def _memory_info(self) -> dict[str, int]:
        """Returns the device's memory statistics, which only a TPU without SPMD reports."""
        if not hasattr(self, "device"):
            return {}
        import torch_xla.runtime
        from torch_xla.core import xla_model

        if torch_xla.runtime.device_type() != "TPU" or torch_xla.runtime.is_spmd():
            return {}
        return xla_model.get_memory_info(self.device)


def _trainium_chips() -> int:
    return len(list(Path("/dev").glob("neuron[0-9]*")))
