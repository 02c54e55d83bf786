"""Lists the ways to run a job on one mesh: each pass size, with and without checkpointing and resharding."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

from torchtune_neuron.backends import Backend
from torchtune_neuron.backends.backend import Strategy
from torchtune_neuron.config.schema import OptimizerSection, parallel_of, uses_muon, vision_of
from torchtune_neuron.forest import Sample
from torchtune_neuron.forest.packing import Packer
from torchtune_neuron.forest.passes import distinct_images, slots_needed, trained_tokens
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.generation.reward_scores import require_vision
from torchtune_neuron.job.job import Job
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.modules.cache_size import CacheShape
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.planning import static
from torchtune_neuron.planning.costs.memory_inputs import MemoryInputs, PassImages
from torchtune_neuron.planning.costs.time import Forward
from torchtune_neuron.planning.costs.vision import pass_flops
from torchtune_neuron.planning.workload import RolloutWorkload, Workload
from torchtune_neuron.utils.errors import UserError

_WORTH_DOUBLING = 0.97  # a doubled pass size must cut the computed tokens to this fraction


class Choice(NamedTuple):
    """One way to run the job. Its counts are totals over the whole run."""

    packer: Packer
    inputs: MemoryInputs
    forward: Forward  # includes a fixed overhead for each pass
    computed: int  # tokens, with padding
    padding: int
    rounds: int  # in one round, every data-parallel rank runs one pass
    unevenness: float  # the slowdown from each round waiting for its largest pass
    image_flops: float  # of forward and backward, apart from a frozen tower's


class Choices:
    def __init__(self, job: Job, workload: Workload, backend: Backend, strategy: Strategy, *, compiles: bool) -> None:
        self._job, self._config, self._workload = job, job.config, workload
        self._backend, self._strategy, self._compiles = backend, strategy, compiles
        self._passes = cache(lambda packer: [packer.pack(step).passes for step in workload.steps])
        if job.base.architecture.vision:
            require_vision(job.method.reward_models)
        self._reward_models = tuple(SavedModel(name).base.architecture for name in job.method.reward_models)

    def on(self, mesh: MeshShape) -> Iterator[Choice]:
        config = self._config
        asked = True if config.activation_offloading else config.activation_checkpointing
        recomputing: list[bool | str] = [False, "selective", True] if asked == "auto" else [asked]
        asked = parallel_of(config).reshard_after_forward
        resharding = [asked] if asked != "auto" else [False, True] if mesh.weight_shards > 1 else [False]
        for choice in (self._measured(packer, mesh) for packer in self._packers(mesh)):
            for checkpointing, reshards in product(recomputing, resharding):
                yield choice._replace(
                    inputs=replace(choice.inputs, checkpointing=checkpointing, reshards=bool(reshards))
                )

    def _packers(self, mesh: MeshShape) -> Iterator[Packer]:
        config, backend, workload = self._config, self._backend, self._workload
        packings = [config.packing] if config.packing != "auto" else ["tree", "none"] if backend.is_static else ["tree"]
        for packing in packings:
            asked = config.tokens_per_pass
            most = backend.largest_useful_pass * mesh.context if asked == "auto" else asked
            packer = Packer(
                packing=packing,
                tokens_per_pass=most,
                max_seq_len=workload.max_seq_len,
                data_ranks=mesh.data_ranks,
                slot_multiple=math.lcm(
                    backend.slot_multiple, mesh.tensor * mesh.context
                ),  # both axes shard the sequence
                most_runs=config.hardware.flash_calls if packing == "tree" else None,
                fewest_slots=backend.fewest_slots,
                pads_targets=backend.slot_multiple > 1,
            )
            if backend.is_static:
                # A pass larger than one rank's part of the largest step would only add padding.
                needed = max(slots_needed(step, share=packing != "none") for step in workload.steps) / mesh.data_ranks
                most = most if asked != "auto" else min(most, round(8 * needed))
                options = static.shapes(packer, workload, most, mesh.tensor)
                yield from options if asked == "auto" else options[-1:]
            elif config.steps_in_backward:
                yield self._one_pass_per_step(packer)
            elif asked != "auto":
                yield packer
            else:
                yield from (replace(packer, tokens_per_pass=size) for size in self._pass_sizes(packer))

    def _pass_sizes(self, packer: Packer) -> list[int]:
        """Returns the pass sizes to try, largest first.

        A size above the backend's largest useful one is tried only if it avoids recomputing shared prefixes.
        """

        def computed(size: int) -> int:
            return sum(
                sum(map(packer.computed_slots, step)) for step in self._passes(replace(packer, tokens_per_pass=size))
            )

        least = self._largest_sample(packer)
        sizes = sorted({max(packer.tokens_per_pass >> halvings, least) for halvings in range(6)})
        while packer.merges_prefixes and computed(2 * sizes[-1]) < _WORTH_DOUBLING * computed(sizes[-1]):
            sizes.append(2 * sizes[-1])
        return sizes[::-1]

    def _one_pass_per_step(self, packer: Packer) -> Packer:
        asked = self._config.tokens_per_pass
        whole = replace(packer, tokens_per_pass=2**40)
        largest = max(whole.pack(step).counts["tokens_computed"] for step in self._workload.every_step())
        if asked != "auto" and largest > asked:
            raise UserError(
                f"optimizer.in_backward needs each step to fit in one pass (micro-batch), but a step has up to "
                f"{largest:,} tokens and tokens_per_pass is {asked:,}. Raise tokens_per_pass, or lower the batch size."
            )
        return replace(packer, tokens_per_pass=largest)

    def _largest_sample(self, packer: Packer) -> int:
        workload = self._workload
        if packer.packing == "none":
            return workload.longest_sequence * workload.most_sequences
        return workload.largest_tree if packer.merges_prefixes else workload.longest_concat_row

    def _measured(self, packer: Packer, mesh: MeshShape) -> Choice:
        job, config, backend, workload = self._job, self._config, self._backend, self._workload
        model, ranks, shape = job.base.architecture, mesh.data_ranks, packer.shape
        steps = self._passes(packer)
        passes = [samples for step in steps for samples in step]
        computed = workload.total([sum(map(packer.computed_slots, step)) for step in steps])
        useful = workload.total(
            [
                sum(slots_needed(samples, share=packer.merges_prefixes, most_runs=packer.most_runs) for samples in step)
                for step in steps
            ]
        )
        count = workload.total([len(step) for step in steps])
        trained, computing = PRECISIONS[config.dtype]
        if shape:
            tokens, targets = shape.rows * shape.slots, shape.rows * shape.targets
            is_flash = backend.has_static_flash and static.reaches_flash_kernel(packer, model, mesh.tensor)
            dense_keys = 0 if is_flash else shape.slots
            all_targets, keys = count * targets, dense_keys or shape.slots / 2
            score_bytes: float = dense_keys * 4  # in fp32
        else:
            # A step that was not measured may fill a pass up to its limit.
            seen = max(map(packer.computed_slots, passes))
            is_all = workload.is_complete
            tokens = (
                seen if is_all else max(min(packer.tokens_per_pass, round(1.15 * seen)), self._largest_sample(packer))
            )
            targets = round(max(map(trained_tokens, passes)) * tokens / seen)
            width = tokens if packer.merges_prefixes else workload.widest_row(packer.packing)
            scores = backend.kept_scores(model, computing, width, workload.mean_context, is_tree=packer.merges_prefixes)
            score_bytes = scores * computing.itemsize
            all_targets, keys = workload.trained, width / 2
            if packer.merges_prefixes:
                keys = backend.computed_keys(model, computing, width, workload.mean_context)
        is_8_bit = isinstance(config.optimizer, OptimizerSection) and config.optimizer.state_bits
        copies_take: Literal["device", "host"] = "host" if backend.has_own_memory else "device"
        inputs = MemoryInputs(
            architecture=model,
            frozen_models=tuple(source.architecture for source in job.frozen_models.values()),
            logit_copies=job.method.logit_copies if job.frozen_models else 0,
            reward_models=self._reward_models,
            frozen=job.selection.frozen,
            has_one_moment=uses_muon(config),
            lora_spec=job.lora_spec,
            rounds_weights=bool(job.rounding),
            trained_size=trained.itemsize,
            compute_size=computing.itemsize,
            state_size=2 if is_8_bit else None,
            mesh=mesh,
            is_fsdp=mesh.devices > 1 and self._strategy != "zero1",
            shards_only_state=self._strategy == "zero1",
            cpu_offload=parallel_of(config).cpu_offload and backend.has_own_memory,
            offloads_activations=config.activation_offloading and backend.has_own_memory,
            steps_in_backward=config.steps_in_backward,
            tokens=tokens,
            targets=targets,
            images=self._most_images(packer, passes),
            trains_tower=vision_of(config).train_tower,
            passes=max(map(len, steps)) // ranks,
            score_bytes=score_bytes,
            scores_at_once=bool(shape),
            kernels=backend.kernels(is_compiled=self._compiles),
            is_fp16=config.dtype == "fp16",
            logits_per_chunk=backend.logits_per_chunk
            // (backend.chunk_divisor_with_teacher if job.frozen_models else 1),
            optimizer_slice=backend.optimizer_slice,
            starting_weights=copies_take if job.method.keeps_starting_weights else None,
            cache_bytes=self.cache_bytes(1),
        )
        forward = Forward.of(model, computed + count * backend.pass_overhead, all_targets, keys)
        rounds = [[step[first : first + ranks] for first in range(0, len(step), ranks)] for step in steps]
        slowest = workload.total([sum(max(map(packer.computed_slots, group)) for group in step) for step in rounds])
        image_flops = workload.total([sum(map(self._image_flops, step)) for step in steps])
        counts = computed, computed - useful, count // ranks
        return Choice(packer, inputs, forward, *counts, slowest * ranks / computed, image_flops)

    def _most_images(self, packer: Packer, passes: list[list[Sample]]) -> PassImages | None:
        if not (largest := self._workload.largest_image):
            return None
        images = max(
            [*map(distinct_images, passes), [largest]], key=lambda images: sum(image.tokens for image in images)
        )
        tiles = tuple(size for image in images for size in image.tile_sizes)
        slots = max(largest.tokens, *map(packer.computed_slots, passes))
        return PassImages(slots, sum(image.tokens for image in images), tiles, largest.tile_sizes)

    def _image_flops(self, samples: list[Sample]) -> float:
        if not (spec := self._job.base.architecture.vision):
            return 0
        trains_tower, is_lora = vision_of(self._config).train_tower, bool(self._job.lora_spec)
        return pass_flops(spec, distinct_images(samples), trains_tower=trains_tower, is_lora=is_lora)

    def cache_bytes(self, prompts: int) -> int:
        """Returns the size of the generation cache for this many prompts, or 0 if the method does not generate."""
        workload, generation = self._workload, self._job.method.generation
        if not (generation and isinstance(workload, RolloutWorkload)):
            return 0
        model, itemsize = self._job.base.architecture, PRECISIONS[self._config.dtype].computed.itemsize
        own = min(generation.max_new_tokens, workload.max_seq_len)
        lengths = workload.common_prefix, workload.longest_prompt - workload.common_prefix, own
        return CacheShape(prompts, generation.group_size, *lengths).bytes(model, itemsize)
