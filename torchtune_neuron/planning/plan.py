"""The plan for a job, and the summary that `tune plan` prints."""

import copy
from dataclasses import dataclass
from typing import Any

from torchtune_neuron.backends.backend import Strategy
from torchtune_neuron.config import Config
from torchtune_neuron.config.loading import AnyConfig
from torchtune_neuron.config.schema import parallel_of
from torchtune_neuron.forest.packing import Packer
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.planning.costs.memory import Memory
from torchtune_neuron.planning.costs.memory_inputs import MemoryInputs

_SETTINGS = ("device", "dtype", "packing", "tokens_per_pass", "activation_checkpointing", "compile")
_COUNTS = ("steps", "passes", "tokens", "tokens_computed", "tokens_padding", "tokens_trained", "flops", "seconds")


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 / 10 else f"{size / 2**20:,.1f} MiB"


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {plural if count > 1 else singular}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job is scheduled on its devices. A plan never changes the result. Rank 0 sends it to the other ranks."""

    device: str
    strategy: Strategy
    mesh: MeshShape
    packer: Packer
    recompute: bool | str
    reshard: bool
    compile: bool
    fuse: bool
    fp8: bool
    memory_inputs: MemoryInputs
    memory: Memory
    budget: int | None  # bytes that tensors may take on a device, if known
    process_bytes: int  # what a run's `peak_memory` counts besides tensors
    host_memory: int  # bytes that one device offloads
    copied: int  # bytes of weights and gradients that a pass copies between the host and one device
    trained_parameters: int
    steps: int
    passes: int  # the most that one device runs in a step
    # Totals for the whole run, estimated from some of its steps:
    tokens: int
    tokens_computed: int
    tokens_padding: int
    tokens_trained: int
    flops: float
    seconds: float | None  # if the hardware's peak FLOP/s are known
    idle_share: float = 0.0  # the fraction of a step that a pipeline spends filling and draining
    waiting_share: float | None = None  # the fraction spent waiting for transfers, if the bandwidths are known
    offload_share: float | None = None  # the fraction spent waiting for the host, if the device's speed is known
    notes: tuple[str, ...] = ()

    def render(self, config: AnyConfig) -> AnyConfig:
        """Returns a copy of the config with this plan's choices written in, so that no `auto` is left."""
        rendered: Any = copy.deepcopy(config)
        rendered.device, rendered.compile, rendered.activation_checkpointing = self.device, self.compile, self.recompute
        rendered.packing, rendered.tokens_per_pass = self.packer.packing, self.packer.tokens_per_pass
        parallel = parallel_of(rendered)
        vars(parallel).update(self.mesh._asdict())
        parallel.reshard_after_forward, parallel.fuse = self.reshard, self.fuse
        return rendered

    def summary(self, config: Config) -> list[str]:
        config, memory = self.render(config), self.memory
        settings = {key: getattr(config, key) for key in _SETTINGS}
        settings |= {"optimizer.lr": lr} if (lr := getattr(config.optimizer, "lr", None)) is not None else {}
        settings |= {
            key: size for key in ("global_batch_size", "global_batch_tokens") if (size := getattr(config, key))
        }
        if self.fp8:
            settings["fp8"] = True
        if self.mesh.weight_shards > 1:
            settings["parallel.reshard_after_forward"] = self.reshard
        available = f" of {gib(self.budget)}" if self.budget else ""
        lines = [
            "Settings: " + " ".join(f"{key}={str(value).lower()}" for key, value in settings.items()),
            f"Layout: {self.mesh}; {self.trained_parameters:,} trained parameters",
            f"Memory: {gib(memory.peak)}{available} per device {self._memory_details(config)}",
            f"Work: {_counted(self.steps, 'step', 'steps')} of up to "
            f"{_counted(self.passes, 'pass (micro-batch)', 'passes (micro-batches)')} per device; "
            f"about {self.tokens:,} tokens in the samples, {self.tokens_computed:,} computed, "
            f"{self.tokens_trained:,} trained on; {self.flops:.2g} FLOPs",
        ]
        if self.idle_share:
            lines.append(
                f"Pipeline: each stage is idle for {self.idle_share:.0%} of a step; more passes would lower that"
            )
        if self.waiting_share:
            lines.append(f"Communication: each device waits for {self.waiting_share:.0%} of a step (modelled)")
        if self.copied:
            lines.append(self._offload_details(config))
        if memory.cache:
            lines.append(f"Sampling: a KV cache of {gib(memory.cache)} per device, freed before the update")
        if self.seconds is not None:
            lines.append(
                f"Time: about {self.seconds / 60:,.1f} minutes, assuming {config.hardware.utilisation:.0%} of the "
                "hardware's peak FLOP/s"
            )
        return [*lines, *self.notes]

    def _memory_details(self, config: Config) -> str:
        """Describes what makes up the peak, and what is allocated later or on the host."""
        memory = self.memory
        text = f"at the peak ({', '.join(f'{name} {gib(size)}' for name, size in memory.parts.items() if size)})"
        if config.steps_in_backward:
            text += "; each gradient is applied and freed as soon as it is computed"
        elif memory.all_gradients > memory.gradients:
            text += f"; gradients grow to {gib(memory.all_gradients)} later, as activations are freed"
        if self.process_bytes:
            text += f"; the whole process takes about {gib(memory.peak + self.process_bytes)}"
        if self.host_memory:
            offloaded = ["weights, gradients and optimizer state"] if self.memory_inputs.cpu_offload else []
            if config.activation_offloading:
                offloaded.append("activations")
            text += f"; {gib(self.host_memory)} of {' and '.join(offloaded)} are offloaded to the host"
        return text

    def _offload_details(self, config: Config) -> str:
        speed = config.hardware.host_gb_per_s
        text = f"Offload: each pass copies {gib(self.copied)}, in {self.copied / speed / 1e9:,.1f} s at {speed:g} GB/s"
        if self.offload_share:
            text += f"; the device waits for copies and for the host's update for {self.offload_share:.0%} of a step"
        return f"{text} (modelled)"

    def to_json(self, config: Config) -> dict[str, Any]:
        config = self.render(config)
        return {
            "peak_memory": self.memory.peak,
            "process_memory": self.memory.peak + self.process_bytes,
            "memory": self.memory.parts,
            "all_gradients": self.memory.all_gradients,
            "cache": self.memory.cache,
            "host_memory": self.host_memory,
            "copied_per_pass": self.copied,
            "memory_available": self.budget,
            "layout": self.mesh._asdict() | {"reshard_after_forward": self.reshard},
            **{key: getattr(config, key) for key in _SETTINGS},
            "lr": getattr(config.optimizer, "lr", None),
            "global_batch_size": config.global_batch_size,
            "shape": self.packer.shape and self.packer.shape._asdict(),
            "trained_parameters": self.trained_parameters,
            **{key: getattr(self, key) for key in _COUNTS},
            "idle_share": self.idle_share,
            "waiting_share": self.waiting_share,
            "offload_share": self.offload_share,
            "utilisation": config.hardware.utilisation,
        }
