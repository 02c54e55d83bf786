"""What training needs to know about a kind of device."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchtune_neuron.config.schema import HardwareSection
from torchtune_neuron.forest import Forest
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.attention.dense import CausalAttention, DenseAttention
from torchtune_neuron.modules.attention.layer import Attend
from torchtune_neuron.modules.target_logits import Vocabulary
from torchtune_neuron.utils.compiling import compiled
from torchtune_neuron.utils.errors import UserError

_COPIES_UNDER_A_CAP = 5  # of a score in bf16: its tanh and its probability in fp32, and that rounded
Kernels = Literal["plain", "in place", "compiled"]
Strategy = Literal["single", "fsdp", "spmd", "zero1"]


class Backend(ABC):
    name: str
    process_group: str
    if_absent: str = ""
    ray_resource: str
    runs_on_ray = True
    has_own_memory = True
    offloads_well = False  # it copies to and from pinned memory while it computes
    keeps_gradients = False  # as zeros between steps
    has_static_flash = False  # a flash kernel for plain rows, within the limits of planning/static.py
    compiles_final_norm = False
    has_fused_adamw = True  # that honours `grad_scale`
    averages_in_collectives = True
    trains_in_fp16 = True
    is_static = False  # every new shape costs a compilation, so a run keeps to one
    compiles_by_default = False
    fuses_by_default = False  # the projections of one input
    slot_multiple = fewest_slots = 1  # of a row
    replays_dropout = True  # torch can restore the device's generator, to recompute with the same noise
    # A pass costs as much as this many more tokens would: launches, and reading the weights.
    pass_overhead = 512
    largest_useful_pass = 16_384  # a larger one is no faster for each token
    logits_per_chunk = 1 << 26
    # Generation may run this many tokens before it reads them. Above 1, every token also has the same shapes.
    tokens_between_waits = 1
    most_sequences = 256  # that generate at once
    optimizer_slice = 1 << 24  # elements
    reserved_bytes = 1 << 30  # of a device's memory, for its runtime and for fragmentation

    device: torch.device

    @abstractmethod
    def local_devices(self) -> int: ...

    @abstractmethod
    def auto_dtype(self) -> str: ...

    @abstractmethod
    def memory(self) -> int | None:
        """Bytes that one process may use, if the device is here to ask."""

    @abstractmethod
    def peak_memory(self) -> int: ...

    def require(self) -> None:
        if not self.local_devices():
            raise UserError(f"device={self.name}, but {self.if_absent}")

    def plan_for(self, hardware: HardwareSection) -> None:  # noqa: B027
        """Takes from a profile what only the device could tell otherwise."""

    def has_fp8(self) -> bool:
        return False

    def strategy(self, *, has_process_group: bool) -> Strategy:
        """How a model is spread over this kind of device."""
        return "fsdp" if has_process_group else "single"

    def planned_strategy(self, hardware: HardwareSection, devices: int) -> Strategy:
        return self.strategy(has_process_group=devices > 1)

    def devices_in_process(self) -> int:
        return 1

    def adapt(self, model: nn.Module) -> None:  # noqa: B027
        """Sets the switches with which a model's modules avoid what this device does badly."""

    def default_processes(self) -> int:
        return self.local_devices()

    def configure_environment(self, processes: int) -> None:  # noqa: B027
        """Sets defaults for this process and its children. What the user has set stays."""

    def early_environment(self) -> dict[str, str]:
        """The defaults that a worker needs before its process group is made, which Ray does before we run."""
        return {}

    def start(self, *, with_process_group: bool, **rendezvous: Any) -> None:
        self.device = torch.device(self.name)
        if with_process_group:
            dist.init_process_group(self.process_group, **rendezvous)

    def allocate(self, model: nn.Module) -> None:
        """Gives a model on the meta device its memory here."""
        # `to_empty` takes a second to import sympy, which a run that does not compile never needs.
        model._apply(lambda each: torch.empty(each.shape, dtype=each.dtype, device=self.device))

    def attention(self, forest: Forest, dtype: torch.dtype, *models: Architecture) -> Attend:
        """How attention runs over a forest, for the `models` that will read it and compute in `dtype`."""
        if forest.is_causal:
            return CausalAttention(forest.positions)
        return DenseAttention(forest.positions, forest.subtree_end)

    def flash_attention(self, forest: Forest, calls: int, *models: Architecture) -> Attend:
        """Attention by `calls` calls of a flash kernel, where `has_static_flash`. `forest` is on the host."""
        raise NotImplementedError

    def kept_scores(
        self, model: Architecture, dtype: torch.dtype, width: int, context: float, *, is_tree: bool
    ) -> float:
        """The numbers that attention keeps for each query and head, in rows of `width` where a query sees `context`."""
        if not model.attentions:
            return 0
        if any(each.cap or each.has_sinks for each in model.attentions):
            return _COPIES_UNDER_A_CAP * width
        has_mask = is_tree or any(window and window < width for window in model.windows)
        return has_mask * width / model.num_heads

    def computed_keys(self, model: Architecture, dtype: torch.dtype, width: int, context: float) -> float:
        """How many keys attention computes for each query of such a forest."""
        return width

    def kernels(self, *, is_compiled: bool) -> Kernels:
        """How elementwise work is done, which decides what it keeps and allocates."""
        return "plain"

    def tuned_classes(self, *, is_compiled: bool) -> dict[type[nn.Module], type[nn.Module]]:
        """For some of the decoder's classes, a subclass that is faster here."""
        return {}

    def tune(self, model: nn.Module, classes: dict[type[nn.Module], type[nn.Module]]) -> None:
        """Gives modules faster classes. One that has a subclass already, the user's or FSDP's, keeps it."""
        self.adapt(model)
        for module in model.modules():
            module.__class__ = classes.get(type(module), type(module))

    def vocabulary(self, *, is_compiled: bool) -> Vocabulary:
        """What computes the head's softmax, where one process has all of it."""
        return Vocabulary()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return compiled(function, dynamic=True)

    def compile_half(self, function: Callable[..., Tensor], *, trains: bool) -> Callable[..., Tensor]:
        """Compiles half a block, which `trains` if any of its weights does."""
        return self.compile(function)

    def compile_by_rows(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles a part of a layer, whose tensors differ from call to call in their leading sizes."""
        return self.compile(function)

    def norms(self, tensors: list[Tensor]) -> Tensor:
        """A vector in fp32 that has the norm of all these tensors together."""
        # By rows: one running sum over millions of squares would lose their low digits.
        return torch.cat([torch.linalg.vector_norm(each, dim=-1).float().flatten() for each in tensors])

    def recompute(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Calls `function` and keeps only its arguments, to call it again in backward."""
        return checkpoint(function, *arguments, use_reentrant=False)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def flush(self) -> None:  # noqa: B027
        """Ends the program that a lazy device has been recording. It does not wait."""

    @property
    def only_traces(self) -> bool:
        """Whether the run is only collecting programs to compile, so that its numbers mean nothing."""
        return False

    def program_cache(self) -> str | None:
        """Where compiled programs are kept between runs, on a device that takes long to compile."""
        return None

    def compilations(self) -> int:
        dynamo = sys.modules.get("torch._dynamo.utils")
        return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0

    def fallbacks(self) -> list[str]:
        """The operators that ran on the CPU because the device lacks them."""
        return []


def set_defaults(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
