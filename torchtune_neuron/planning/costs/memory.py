"""Estimates the peak of allocated tensors on one device, from sizes alone."""

from dataclasses import replace
from typing import NamedTuple

from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.decoder import chunk_of
from torchtune_neuron.modules.lora import HEAD_TARGET, LoRASpec
from torchtune_neuron.modules.mixer import FP32
from torchtune_neuron.planning.costs.activations import kept_activations, stream_bytes
from torchtune_neuron.planning.costs.memory_inputs import MemoryInputs


class Memory(NamedTuple):
    """A device's bytes at the moment of the peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # includes a pass's temporary tensors
    all_gradients: int  # when backward has ended; 0 if they never all exist at once
    on_host: int  # offloaded, so not part of the peak
    cache: int = 0  # the generation cache, which may or may not exist at the peak

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("weights", "gradients", "optimizer", "activations")}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    def fits(self, budget: int | None) -> bool:
        """Whether the peak fits a budget. Only the activations are uncertain, so they get a margin of 10%."""
        return not budget or self.peak + self.activations / 10 <= budget


def estimate(inputs: MemoryInputs) -> Memory:
    """Estimates a step's peak, on the device where it is highest."""
    if inputs.mesh.pipeline == 1:
        return estimate_stage(inputs)
    stages = {0, 1, inputs.mesh.pipeline - 1}  # later middle stages keep fewer passes than the second
    return max((estimate_stage(inputs.of_stage(stage)) for stage in stages), key=lambda memory: memory.peak)


def estimate_stage(inputs: MemoryInputs) -> Memory:
    """Estimates one stage's peak, as the largest of the points in a step at which it can occur.

    `wide` is the size of a trained weight in bytes, and `narrow` the size of the dtype that layers compute in.
    """
    model, mesh, wide, narrow = inputs.architecture, inputs.mesh, inputs.trained_size, inputs.compute_size
    block, embedding = _block_parameters(model, mesh.tensor), model.vocab_size * model.hidden_size / mesh.tensor
    count = _matrices(model, embedding=inputs.is_first, head=inputs.is_last)
    embeddings, shards = count * embedding + model.input_parameters, mesh.weight_shards
    # Under expert parallelism, FSDP gathers only a rank's own experts.
    experts = max(
        sum(linear.weights for linear in layer.projections(model.hidden_size).values() if linear.experts > 1)
        for layer in model.layers
    )
    gathered = 1 - experts * (1 - 1 / mesh.expert) / model.block_parameters
    # The number of layers, in units of the largest one.
    layers = sum(linear.weights for _, linear in model.linear_layers) / model.block_parameters
    if inputs.lora_spec:
        trained, trained_size = adapter_parameters(model, inputs.lora_spec) / mesh.tensor, FP32
        per_weight = inputs.lora_spec.base_format.bytes_per_weight(model.hidden_size, narrow)
        block_bytes = block * per_weight + trained * FP32 / layers
        weights = layers * block_bytes + embeddings * narrow
    else:
        trained, trained_size, block_bytes = layers * block + embeddings, wide, block * narrow
        weights = trained * wide
    frozen = inputs.frozen.parameters / mesh.tensor
    trained = max(0, trained - frozen)
    gradients, state = trained * trained_size, trained * (inputs.state_size or 2 * trained_size)
    if inputs.has_one_moment:
        state -= (trained - _trained_embeddings(inputs, embedding)) * trained_size
    # Generation needs its own copy of the weights, unless they are unsharded and already in the compute dtype.
    sampled_copy = 0.0
    if inputs.is_fsdp or (wide != narrow and not inputs.lora_spec):
        sampled_copy = weights if inputs.lora_spec else weights * narrow / wide
    starting_weights = gradients / shards if inputs.holds_starting_weights else 0
    if inputs.shards_only_state:
        state = (state + 2 * gradients) / mesh.data_ranks
        weights, gradients = (weights, gradients) if inputs.lora_spec else (trained * narrow, trained * narrow)
    else:
        weights, gradients, state = (size / shards for size in (weights, gradients, state))
    on_host = 0.0
    if inputs.offloads_activations:
        on_host = model.num_layers * inputs.tokens / mesh.context * stream_bytes(inputs) * inputs.open_passes
    if inputs.cpu_offload:
        on_host, weights, gradients, state = on_host + weights + gradients + state, 0, 0, 0
    weights += starting_weights + sum(
        _frozen_model_bytes(inputs, frozen_model) for frozen_model in inputs.frozen_models
    )

    head_gradient = 0 if inputs.lora_spec or inputs.frozen.head or not inputs.is_last else embedding * narrow
    held_embeddings = held_block = reducing = casts = 0.0
    if inputs.is_fsdp:
        held_embeddings, held_block = embeddings * narrow, block_bytes * gathered
        # An FSDP group's gradients are copied to fp32 for the reduction, while the previous group's copy may remain.
        reducing = 0 if inputs.lora_spec else block * gathered * (narrow + 2 * FP32)
    elif wide != narrow and not inputs.lora_spec and not inputs.shards_only_state:
        casts = narrow * (embedding + block * (1 if inputs.checkpointing is True else layers))

    def held(blocks_if_resharding: int) -> float:
        blocks = blocks_if_resharding if inputs.reshards else layers
        return held_embeddings + blocks * held_block + casts + head_gradient

    # Each `in_...` pair is the bytes of gradients, and of everything else temporary, at one point in the step.
    one_pass, in_backward = kept_activations(replace(inputs, tokens=inputs.tokens // mesh.context))
    kept = one_pass * inputs.open_passes
    earlier = gradients if inputs.passes > 1 else 0
    in_head = (earlier, kept + held(0) + (_head(inputs) if inputs.is_last else 0))
    in_block = (earlier, kept + in_backward + held(2) + reducing * FP32 / (narrow + 2 * FP32))
    in_reduction = (earlier, kept - one_pass * min(1, 2 / model.num_layers) + held(1) + reducing)
    all_gradients = 0 if inputs.steps_in_backward else gradients
    # When backward reaches the first block, the other blocks have freed their activations and gained gradients.
    done = 1 - 1 / model.num_layers
    of_embeddings = 0 if inputs.lora_spec else embeddings * trained_size / shards
    of_blocks = max(0, all_gradients - of_embeddings) * done
    in_first_block = (of_blocks, in_block[1] - done * one_pass)
    # With replicas, the reduced gradients stay in fp32 until backward ends.
    summed = layers * block * FP32 / shards if mesh.replicate > 1 and trained_size < FP32 else 0
    ending = max(_embedding_backward(inputs, embedding, embeddings), held_embeddings + reducing)
    # Until a step's last backward, the gathered blocks and the activations of later passes remain.
    if inputs.passes > 1 and inputs.is_fsdp:
        ending += kept - one_pass
        if not inputs.reshards:
            ending += layers * held_block + held_embeddings
    at_the_end = (all_gradients, summed + ending)
    in_update = (gradients if not inputs.steps_in_backward else head_gradient, _update(inputs, embedding))
    in_sampling = (0, sampled_copy + inputs.cache_bytes + in_backward if inputs.cache_bytes else 0)
    points = in_head, in_block, in_reduction, in_first_block, at_the_end, in_update, in_sampling
    at_the_peak, activations = max(points, key=sum)
    return Memory(*map(round, (weights, at_the_peak, state, activations, all_gradients, on_host, inputs.cache_bytes)))


def with_sampling(inputs: MemoryInputs) -> Memory:
    """Estimates the peak of a job that also generates for a few prompts between steps."""
    return estimate(replace(inputs, cache_bytes=1))


def adapter_parameters(model: Architecture, lora_spec: LoRASpec) -> int:
    adapted = [linear for name, linear in model.linear_layers if name in lora_spec.targets]
    total = sum(linear.experts * lora_spec.rank * (linear.outputs + linear.inputs) for linear in adapted)
    if lora_spec.dora:
        total += sum(linear.experts * linear.outputs for linear in adapted)
    if HEAD_TARGET in lora_spec.targets:
        total += lora_spec.rank * (model.vocab_size + model.hidden_size)
    return total + _matrices(model, embedding=True, head=True) * len(lora_spec.tokens) * model.hidden_size


def _matrices(model: Architecture, *, embedding: bool, head: bool) -> int:
    """Returns how many matrices the embedding, the output head or both are stored in."""
    if embedding and head and not model.tied:
        return 2
    return 1 if embedding or head else 0


def _trained_embeddings(inputs: MemoryInputs, embedding: float) -> float:
    """Returns the number of trained parameters in the embedding and the output head."""
    if inputs.lora_spec:
        return 0
    model, frozen = inputs.architecture, inputs.frozen
    return embedding * _matrices(model, embedding=not frozen.embedding, head=not (model.tied or frozen.head))


def _block_parameters(model: Architecture, degree: int) -> float:
    keys_and_values = 2 * model.num_kv_heads * model.head_dim * model.hidden_size
    kv_degree = degree if degree <= model.num_kv_heads else 1
    return (model.block_parameters - keys_and_values) / degree + keys_and_values / kv_degree


def _frozen_model_bytes(inputs: MemoryInputs, model: Architecture) -> float:
    held = model.parameters / inputs.mesh.tensor / inputs.mesh.weight_shards / inputs.mesh.pipeline
    blocks = sum(linear.weights for _, linear in model.linear_layers)
    gathered = model.parameters - blocks + 2 * model.block_parameters if inputs.is_fsdp else 0
    return inputs.compute_size * (held + gathered / inputs.mesh.tensor)


def _head(inputs: MemoryInputs) -> float:
    model, narrow = inputs.architecture, inputs.compute_size
    logits = min(inputs.targets // inputs.mesh.context, chunk_of(model, inputs.logits_per_chunk)) * model.vocab_size
    if inputs.frozen_models:
        per_logit = 8.0 * FP32
    elif inputs.kernels == "compiled" and inputs.mesh.tensor == 1:
        per_logit = 2 * narrow  # the logits and their gradient
    elif inputs.kernels == "native" and inputs.mesh.tensor == 1 and not (model.logit_cap or inputs.is_fp16):
        per_logit = narrow  # the gradient overwrites the logits
    else:
        per_logit = narrow
        if narrow < FP32:
            per_logit += FP32  # a copy in fp32
        if inputs.kernels == "plain":
            per_logit += FP32
        elif narrow < FP32:
            per_logit += narrow
        if model.logit_cap:
            per_logit += 2 * FP32
        per_logit /= inputs.mesh.tensor
    embedding = model.vocab_size * model.hidden_size / inputs.mesh.tensor
    if inputs.lora_spec:
        copies = 2 * narrow * embedding if inputs.lora_spec.tokens else 0
    else:
        copies = embedding * (2 * FP32 - narrow) if inputs.is_fp16 else 0  # the head's gradient is summed in fp32
    rows = 4 * inputs.targets / inputs.mesh.context
    if inputs.mesh.context > 1:  # all slots are gathered, and then the targets are selected
        rows += inputs.tokens + inputs.targets
    return logits * per_logit + rows * model.hidden_size * narrow + copies


def _embedding_backward(inputs: MemoryInputs, embedding: float, embeddings: float) -> float:
    """Returns the bytes that the embedding's backward needs, beyond the finished gradients."""
    if inputs.lora_spec or not embeddings or (inputs.frozen.embedding and inputs.frozen.head):
        return 0
    model = inputs.architecture
    if inputs.is_fsdp:
        reducing = embeddings * (inputs.compute_size + FP32)
        if model.input_parameters:
            return reducing
        summing = embedding * inputs.compute_size if model.tied or not inputs.reshards else 0
        return reducing + max(summing, embeddings * FP32 / inputs.mesh.weight_shards)
    # A tied head's gradient is kept until the embedding's is ready. Their sum is added to that of earlier passes.
    numbers = embedding if model.tied else 0
    if (inputs.passes > 1 or inputs.steps_in_backward) and not inputs.frozen.embedding:
        numbers += embedding
    if inputs.passes > 1:
        numbers = max(numbers, model.input_parameters)
    return numbers * inputs.trained_size


def _update(inputs: MemoryInputs, embedding: float) -> float:
    is_fused = inputs.state_size is None and (inputs.lora_spec or inputs.trained_size == FP32)
    copies = 2 if inputs.kernels == "compiled" else 8  # includes the noise for stochastic rounding
    return 0 if is_fused else copies * FP32 * min(inputs.optimizer_slice, embedding / inputs.mesh.weight_shards)
