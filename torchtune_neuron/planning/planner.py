"""Resolves every `auto` to the fastest choice that fits in memory. If none fits, it says which changes would."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from torchtune_neuron.backends import Backend, host_backend
from torchtune_neuron.backends.backend import Strategy
from torchtune_neuron.config.component import Component
from torchtune_neuron.config.schema import Config, parallel_of, uses_muon, vision_of
from torchtune_neuron.data.dataset import is_streamed
from torchtune_neuron.job.job import Job, Prepared
from torchtune_neuron.parallel.mesh import MeshShape, mesh_shapes
from torchtune_neuron.planning import static
from torchtune_neuron.planning.advice import changes_that_fit, changes_that_fit_the_host
from torchtune_neuron.planning.checks import check_settings
from torchtune_neuron.planning.choices import Choice, Choices
from torchtune_neuron.planning.costs.communication import waiting_seconds
from torchtune_neuron.planning.costs.memory import estimate
from torchtune_neuron.planning.costs.offload import copied_bytes, host_bytes, offload_seconds
from torchtune_neuron.planning.costs.time import Forward
from torchtune_neuron.planning.costs.vision import VisionCounts
from torchtune_neuron.planning.costs.weights import adapter_parameters
from torchtune_neuron.planning.plan import Plan, gib
from torchtune_neuron.planning.towers import frozen_towers
from torchtune_neuron.planning.workload import MeasuredWorkload, RolloutWorkload, Workload
from torchtune_neuron.utils.errors import UserError

_RESHARDING = 1.03  # the rough slowdown from resharding after forward
_EACH_AXIS = 1.03  # the slowdown from each axis other than FSDP's, for its smaller matmuls and its copies
_WORTH_A_SEARCH = 1.1  # the smallest speed-up for which another axis is used
_USUAL_TFLOPS = 150  # with no profile, copies are weighed against the compute of a 24 GB card
_MOSTLY_PADDING = 0.5  # a fraction of the computed tokens


class DoesNotFitError(UserError):
    """No plan fits in the memory of the devices or of their host."""


def found_dtype(config: Config, backend: Backend) -> str:
    """Returns the config's dtype, with `auto` resolved for its hardware."""
    backend.plan_for(config.hardware)
    return backend.auto_dtype() if config.dtype == "auto" else config.dtype


def measured_workload(prepared: Prepared, backend: Backend, steps: int = 8) -> Workload:
    """Measures some of the run's steps. A fixed shape must suit every step, so it is sized from twice as many."""
    if generation := prepared.job.method.generation:
        return RolloutWorkload(prepared.job.config, prepared.data, prepared.batches, steps, generation)
    measured = 2 * steps if backend.is_static else steps
    workload = MeasuredWorkload(prepared.job.config, prepared.data, prepared.batches, measured)
    if is_streamed(prepared.job.config):
        workload.allow_for_unseen(is_static=backend.is_static)
    return workload


def plan_ahead(prepared: Prepared, backend: Backend, devices: int, steps: int = 8) -> Plan:
    """Plans a job for devices that this machine need not have."""
    strategy = backend.planned_strategy(prepared.job.config.hardware, devices)
    return Planner(prepared.job, measured_workload(prepared, backend, steps), backend, devices, strategy).resolve()


def _budget(backend: Backend, memory: float | None) -> int | None:
    """Returns how many bytes of a device's memory tensors may take."""
    return round(memory - min(backend.reserved_bytes, memory / 8)) if memory else None


class Planner:
    def __init__(self, job: Job, workload: Workload, backend: Backend, devices: int, strategy: Strategy) -> None:
        self._job, self._config, self._workload = job, job.config, workload
        self._backend, self._devices, self._strategy = backend, devices, strategy
        hardware = job.config.hardware
        self._knows_speeds = devices > 1 and all(
            (hardware.peak_tflops, hardware.link_gb_per_s, hardware.network_gb_per_s)
        )
        self._compiles = backend.compiles_by_default if job.config.compile == "auto" else bool(job.config.compile)
        self._choices = Choices(job, workload, backend, strategy, compiles=self._compiles)
        model, frozen = job.base.architecture, job.selection.frozen
        self._trained = (
            adapter_parameters(model, job.lora_spec) if job.lora_spec else model.parameters
        ) - frozen.parameters
        self._backward = {
            "trained": 0 if job.lora_spec else max(0, self._trained) / model.parameters,
            "reached": 1 - frozen.first_layers / model.num_layers,
        }
        in_vision = VisionCounts.of(model.vision, job.lora_spec, trains_tower=vision_of(job.config).train_tower)
        self._trained += in_vision.adapters if job.lora_spec else in_vision.sharded

    def resolve(self, host_memory: int | None = None) -> Plan:
        """`host_memory` is the bytes of its host's memory that each device has, if they are known."""
        config, backend = self._config, self._backend
        backend.plan_for(config.hardware)
        check_settings(self._job, backend, self._devices, self._strategy, compiles=self._compiles)
        hardware = config.hardware
        budget = _budget(backend, hardware.memory_gib * 2**30 if hardware.memory_gib else backend.memory())
        best, smallest = self._search(budget)
        if best is None:
            assert budget is not None
            advice = changes_that_fit(smallest.inputs, config, backend, budget)
            raise DoesNotFitError(
                f"This job needs {gib(estimate(smallest.inputs).peak)} on each device, but only {gib(budget)} is "
                f"available. {advice}\nTo try anyway, raise hardware.memory_gib."
            )
        self._require_host(best, hardware.host_memory_gib * 2**30 if hardware.host_memory_gib else host_memory)
        return self._plan(self._with_largest_cache(best, budget), budget)

    def _require_host(self, choice: Choice, memory: float | None) -> None:
        """Refuses a host that cannot hold what is offloaded. Pinned memory is never swapped, so the run would die."""
        needed, budget = host_bytes(choice.inputs), _budget(host_backend(), memory)
        if memory and budget is not None and needed > budget:
            raise DoesNotFitError(
                f"This job offloads {gib(needed)} from each device, but the host has only {gib(budget)} of memory for "
                f"each, after {gib(round(memory) - budget)} is reserved for the system. "
                f"{changes_that_fit_the_host(choice.inputs, self._config, budget)}\n"
                "To try anyway, raise hardware.host_memory_gib."
            )

    def _with_largest_cache(self, choice: Choice, budget: int | None) -> Choice:
        """Sizes the generation cache for all of a device's prompts at once, or for as many as fit."""
        workload, generation = self._workload, self._job.method.generation
        if not (generation and isinstance(workload, RolloutWorkload)):
            return choice
        prompts = math.ceil(max(map(len, workload.prompts)) / choice.inputs.mesh.data_ranks)
        counts = range(max(1, min(prompts, self._backend.most_sequences // generation.group_size)), 0, -1)
        candidates = (replace(choice.inputs, cache_bytes=self._choices.cache_bytes(count)) for count in counts)
        return choice._replace(inputs=next(inputs for inputs in candidates if estimate(inputs).fits(budget)))

    def _cost(self, choice: Choice) -> float:
        """Returns the time that a choice spends computing, in FLOPs. It ranks the choices on one mesh."""
        inputs, forward = choice.inputs, choice.forward
        flops = forward.with_backward(**self._backward) + choice.image_flops
        if inputs.checkpointing and inputs.trains_tower:
            flops += choice.image_flops / (2 if inputs.lora_spec else 3)
        flops += forward.recomputed(inputs.checkpointing, is_compiled=inputs.kernels == "compiled")
        return flops * (_RESHARDING if inputs.reshards else 1) / (1 - self._idle_share(choice))

    def _idle_share(self, choice: Choice) -> float:
        fill = (choice.inputs.mesh.pipeline - 1) * self._workload.total_steps
        return fill / (choice.rounds + fill)

    def _waiting_share(self, choice: Choice) -> float | None:
        """Returns the fraction of its time that a device waits for transfers, if the hardware's speeds are known."""
        if not self._knows_speeds:
            return None
        computing = self._seconds_per_pass(choice)
        waiting = waiting_seconds(choice.inputs, self._config.hardware, self._trained, computing)
        return waiting / (waiting + computing)

    def _offload_share(self, choice: Choice) -> float:
        """Returns the fraction of its time that a device waits for the host's copies and its update."""
        if not choice.inputs.cpu_offload:
            return 0
        computing = self._seconds_per_pass(choice)
        waiting = offload_seconds(choice.inputs, self._config.hardware, computing)
        return waiting / (waiting + computing)

    def _seconds_per_pass(self, choice: Choice) -> float:
        hardware = self._config.hardware
        flops = self._cost(choice) * (1 - self._idle_share(choice)) * choice.unevenness
        speed = (hardware.peak_tflops or _USUAL_TFLOPS) * 1e12 * hardware.utilisation
        return flops / choice.rounds / choice.inputs.mesh.devices / speed

    def _cost_with_offload(self, choice: Choice) -> float:
        return self._cost(choice) / (1 - self._offload_share(choice))

    def _price(self, choice: Choice) -> float:
        """Returns `_cost` with uneven passes and communication added, so that it can be compared across meshes."""
        axes = sum(degree > 1 for degree in choice.inputs.mesh[2:])
        cost = self._cost_with_offload(choice) * choice.unevenness * _EACH_AXIS**axes
        return cost / (1 - (self._waiting_share(choice) or 0))

    def _fuses(self, mesh: MeshShape) -> bool:
        """Whether projections of the same input share one matrix.

        `auto` keeps them separate if custom modules, sharding patterns or a custom optimizer may rely on that.
        """
        config, parallel = self._config, parallel_of(self._config)
        if uses_muon(config) and not config.lora:  # Muon orthogonalises each projection separately
            return False
        if self._strategy == "spmd" and mesh.tensor > 1:  # splitting the result would move data between shards
            return False
        is_custom = config.modules or parallel.sharding or isinstance(config.optimizer, Component)
        return self._backend.fuses_by_default and not is_custom if parallel.fuse == "auto" else bool(parallel.fuse)

    def _search(self, budget: int | None) -> tuple[Choice | None, Choice]:
        """Returns the best choice that fits, if any, and the first mesh's choice with the lowest peak.

        The first plain mesh that fits is the default. A mesh with another axis replaces it only if that is clearly
        faster, and the config sets none of `replicate`, `shard` and `tensor`. A pipeline restricts what a recipe may
        do, so it is tried only if nothing else fits, or if transfers would take most of the time.
        """
        meshes = self._meshes()
        first = list(self._choices.on(meshes[0]))
        best = None
        for mesh in (shape for shape in meshes if shape.is_plain):
            if best := self._best_of(first if mesh == meshes[0] else self._choices.on(mesh), budget):
                break
        for in_stages in (False, True):
            if best and not self._may_be_beaten(best, in_stages):
                continue
            others = (shape for shape in meshes if not shape.is_plain and (shape.pipeline > 1) == in_stages)
            rivals = filter(None, (self._best_of(self._choices.on(shape), budget) for shape in others))
            rival = min(rivals, key=self._price, default=None) if self._knows_speeds else next(rivals, None)
            if rival and (not best or _WORTH_A_SEARCH * self._price(rival) < self._price(best)):
                best = rival
        return best, min(first, key=lambda choice: estimate(choice.inputs).peak)

    def _may_be_beaten(self, choice: Choice, by_a_pipeline: bool) -> bool:
        asked = parallel_of(self._config)
        is_laid_out = asked.replicate != "auto" or asked.shard != "auto" or asked.tensor != "auto"
        if is_laid_out or (waiting := self._waiting_share(choice)) is None:
            return False
        if by_a_pipeline:
            return waiting > 0.5
        return self._price(choice) > _WORTH_A_SEARCH * self._cost_with_offload(choice)

    def _meshes(self) -> list[MeshShape]:
        job, asked = self._job, parallel_of(self._config)
        models = [source.architecture for source in (job.base, *job.frozen_models.values())]
        meshes = mesh_shapes(self._config, models, self._devices)
        # An axis left at `auto` is not tried where it would be refused, or with custom modules or a custom optimizer.
        is_custom = self._config.modules or isinstance(self._config.optimizer, Component)
        if job.method.generation or self._backend.is_static or is_custom:
            unasked = [axis for axis in ("pipeline", "context", "expert") if getattr(asked, axis) == "auto"]
            if job.method.generation:
                unasked.append("tensor")
            if self._strategy == "zero1":
                unasked.append("replicate")
            meshes = [mesh for mesh in meshes if all(getattr(mesh, axis) == 1 for axis in unasked)]
        if not meshes:
            raise UserError(
                f"The degrees under `parallel` leave some of this run's {self._devices} devices idle. Raise a degree."
            )
        return meshes

    def _best_of(self, choices: Iterable[Choice], budget: int | None) -> Choice | None:
        self._rivals = [choice for choice in choices if estimate(choice.inputs).fits(budget)]
        return min(self._rivals, key=self._price if self._knows_speeds else self._cost_with_offload, default=None)

    def _plan(self, best: Choice, budget: int | None) -> Plan:
        job, workload, model = self._job, self._workload, self._job.base.architecture
        work = (best.computed - best.padding, workload.trained, workload.mean_context)
        inputs, hardware = best.inputs, self._config.hardware
        flops = Forward.of(model, *work).with_backward(**self._backward) * job.method.updates_per_step
        flops += sum(sum(Forward.of(frozen, *work)) for frozen in inputs.frozen_models)
        is_live = job.method.generation or job.method.keeps_starting_weights
        flops += job.method.reference_forwards * sum(Forward.of(model, *work)) / (1 if is_live else workload.epochs)
        towers = frozen_towers(job, workload)
        flops += best.image_flops * job.method.updates_per_step + towers.flops
        flops_per_second = (hardware.peak_tflops or 0) * 1e12 * hardware.utilisation * inputs.mesh.devices
        idle, waiting, offload = self._idle_share(best), self._waiting_share(best), self._offload_share(best)
        busy = (1 - idle) * (1 - (waiting or 0)) * (1 - offload)
        return Plan(
            device=self._backend.name,
            strategy=self._strategy,
            mesh=inputs.mesh,
            packer=best.packer,
            recompute=inputs.checkpointing,
            reshard=inputs.reshards,
            compile=self._compiles,
            fuse=self._fuses(inputs.mesh),
            fp8=self._job.fp8,
            memory_inputs=inputs,
            memory=estimate(inputs),
            budget=budget,
            process_bytes=self._backend.process_bytes,
            host_memory=host_bytes(inputs),
            copied=round(copied_bytes(inputs)) if inputs.cpu_offload else 0,
            trained_parameters=self._trained,
            steps=workload.total_steps,
            passes=best.inputs.passes,
            tokens=workload.tokens,
            tokens_computed=best.computed,
            tokens_padding=best.padding,
            tokens_trained=workload.trained,
            flops=flops,
            seconds=flops / flops_per_second / busy if flops_per_second else None,
            idle_share=idle,
            waiting_share=waiting,
            offload_share=offload if hardware.peak_tflops else None,
            notes=tuple(self._static_notes(best)) if best.packer.shape else towers.notes,
        )

    def _static_notes(self, best: Choice) -> Iterator[str]:
        packer, config, share = best.packer, self._config, best.padding / best.computed
        assert packer.shape is not None
        is_flash = static.reaches_flash_kernel(packer, self._job.base.architecture, best.inputs.mesh.tensor)
        others = [self._cost(choice) for choice in self._rivals if choice.packer.packing != packer.packing]
        if config.packing != "auto":
            why = "as configured"
        elif others:
            why = f"the other packing would cost {min(others) / self._cost(best):.2f} times as much"
        else:
            why = "the other packing does not fit"
        flash = ""
        if self._backend.has_static_flash:
            flash = f"; its attention {'can' if is_flash else 'cannot'} use Neuron's flash kernel"
        yield (
            f"Shape: every pass is padded to {packer.shape.rows} x {packer.shape.slots} tokens, and {share:.0%} of "
            f"them are padding. packing={packer.packing} ({why}){flash}."
        )
        if share > _MOSTLY_PADDING and best.inputs.passes == 1:
            key = "global_batch_tokens" if config.global_batch_tokens else "global_batch_size"
            yield (
                f"warning: The batch is too small for {packer.data_ranks} data-parallel ranks, so each step is mostly "
                f"padding. {key}={getattr(config, key) * math.ceil(1 / (1 - share))} would fill the ranks."
            )
