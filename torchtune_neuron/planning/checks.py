"""Refuses, before weights load, settings that cannot work together or on the chosen device."""

from importlib.util import find_spec

from torchtune_neuron.backends import Backend
from torchtune_neuron.backends.backend import Strategy
from torchtune_neuron.config.component import Component
from torchtune_neuron.config.schema import Config, parallel_of, uses_muon
from torchtune_neuron.job.job import Job
from torchtune_neuron.modules import Architecture
from torchtune_neuron.utils.errors import UserError

_FP8_MULTIPLE = 16
_MOST_FLASH_CALLS, _WIDEST_FLASH_HEAD = 16, 512


def check_settings(job: Job, backend: Backend, devices: int, strategy: Strategy, *, compiles: bool) -> None:
    config = job.config
    if backend.is_static and config.dtype == "fp16":
        raise UserError(
            f"dtype=fp16 copies each gradient norm to the host, which stalls device={backend.name}. Use dtype=mixed."
        )
    if config.dtype == "fp16" and not backend.trains_in_fp16:
        raise UserError(f"dtype=fp16 is not supported on device={backend.name}. Use dtype=bf16 or mixed.")
    if backend.is_static and job.rounding:
        raise UserError(f"qat has not been made to work on device={backend.name}. Use a CPU or a GPU, or remove it.")
    if backend.is_static and config.activation_offloading:
        raise UserError(f"activation_offloading is for GPUs, and does not work on device={backend.name}. Remove it.")
    if config.steps_in_backward and (devices > 1 or backend.is_static):
        raise UserError(
            "optimizer.in_backward needs one CPU or GPU, because sharded gradients are complete only after the "
            "backward pass. Remove it, or train on a single CPU or GPU."
        )
    if backend.is_static and uses_muon(config) and not (config.lora and isinstance(config.optimizer, Component)):
        raise UserError(f"Muon does not run on device={backend.name}. Use optimizer=adamw.")
    _check_layer_kinds(job, backend)
    if backend.is_static and (job.method.generation or job.method.keeps_starting_weights):
        raise UserError(
            f"This recipe creates samples of new lengths at every step, but device={backend.name} compiles one fixed "
            "shape for the whole run. Run it on a CPU or a GPU."
        )
    for axis in ("tensor", "pipeline", "context", "expert"):
        if getattr(parallel_of(config), axis) not in ("auto", 1):
            if job.method.generation:
                raise UserError(
                    f"This recipe cannot use parallel.{axis}, because each device generates completions on its own "
                    "and needs the whole model. Remove it."
                )
            if backend.is_static and axis != "tensor":
                raise UserError(
                    f"parallel.{axis} needs transfers between ranks that are not known to work on "
                    f"device={backend.name}. Remove it, or use parallel.tensor."
                )
    if config.hardware.flash_calls:
        _check_flash(job, backend)
    if strategy in ("spmd", "zero1"):
        _check_without_fsdp(job, strategy)
    if parallel_of(config).cpu_offload and backend.has_own_memory:
        _check_offload(config, backend, devices)
    if job.fp8:
        _check_fp8(config, job.base.architecture, backend, compiles)


def _check_layer_kinds(job: Job, backend: Backend) -> None:
    if backend.is_static and job.base.architecture.vision:
        raise UserError(
            f"The number and sizes of images change with every batch, but device={backend.name} compiles one fixed "
            "shape. Train on images with a CPU or a GPU."
        )
    if backend.is_static:
        for source in (job.base, *job.frozen_models.values()):
            if source.architecture.is_recurrent or source.architecture.has_experts:
                kind = "recurrent layers" if source.architecture.is_recurrent else "experts"
                raise UserError(
                    f"{source.name} has {kind}, whose tensor shapes change with every batch, but "
                    f"device={backend.name} compiles one fixed shape. Train it on a CPU or a GPU."
                )
    if job.base.architecture.has_experts and uses_muon(job.config):
        raise UserError("Muon would orthogonalise all of a layer's experts as one matrix. Use optimizer=adamw.")
    if job.router_loss_weight and not job.base.architecture.has_experts:
        raise UserError(f"router_loss_weight balances experts, and {job.base.name} has none. Remove it.")


def _check_offload(config: Config, backend: Backend, devices: int) -> None:
    if devices == 1 and not backend.offloads_well:
        raise UserError(f"parallel.cpu_offload on one device is for GPUs, not for device={backend.name}. Remove it.")
    if config.steps_in_backward:
        raise UserError(
            "optimizer.in_backward frees gradients on the device, where parallel.cpu_offload keeps none. Remove "
            "optimizer.in_backward."
        )


def _check_flash(job: Job, backend: Backend) -> None:
    if not backend.has_static_flash:
        raise UserError(f"hardware.flash_calls is only for Trn2 and Trn3, not device={backend.name}. Remove it.")
    if (job.config.hardware.flash_calls or 0) > _MOST_FLASH_CALLS:
        raise UserError(f"hardware.flash_calls can be at most {_MOST_FLASH_CALLS}. Usual values are 2 and 3.")
    for source in (job.base, *job.frozen_models.values()):
        if any(
            spec.cap or spec.has_sinks or spec.head_dim > _WIDEST_FLASH_HEAD for spec in source.architecture.attentions
        ):
            raise UserError(
                f"hardware.flash_calls cannot be used with {source.name}: the flash kernel supports neither soft "
                f"caps, nor attention sinks, nor a head size above {_WIDEST_FLASH_HEAD}. Remove it."
            )


def _check_fp8(config: Config, model: Architecture, backend: Backend, compiles: bool) -> None:
    if not backend.has_fp8():
        raise UserError("fp8 needs an H100 or a later GPU. Remove it.")
    if config.dtype not in ("bf16", "mixed") or not compiles:
        raise UserError(
            "fp8 needs dtype=bf16 or mixed, and compile=true. Without compilation, its casts cost more than it saves."
        )
    if any(size % _FP8_MULTIPLE for _, layer in model.linear_layers if layer.experts == 1 for size in layer[:2]):
        raise UserError(
            f"fp8 needs layers whose widths are multiples of {_FP8_MULTIPLE}, and this model's are not. Remove it."
        )
    if not find_spec("torchao"):
        raise UserError("fp8 needs torchao: pip install '.[fp8]'")


def _check_without_fsdp(job: Job, strategy: Strategy) -> None:
    parallel = parallel_of(job.config)
    if parallel.cpu_offload or parallel.sharding:
        raise UserError("parallel.cpu_offload and parallel.sharding need FSDP, which XLA does not use. Remove them.")
    if strategy == "spmd":
        return
    use_spmd = "does not work with one process per XLA core. Use SPMD: start without torchrun's flags."
    if parallel.replicate not in ("auto", 1):
        raise UserError(f"parallel.replicate above 1 {use_spmd}")
    if job.frozen_models:
        raise UserError(f"Distillation {use_spmd}")
