"""Estimates what offloading costs: memory on the host, copies to and from it, and the update that it computes."""

from torchtune_neuron.config.schema import HardwareSection
from torchtune_neuron.modules import Architecture
from torchtune_neuron.planning.costs.activations import stream_bytes
from torchtune_neuron.planning.costs.memory_inputs import MemoryInputs
from torchtune_neuron.planning.costs.vision import whole_bytes
from torchtune_neuron.planning.costs.weights import Counts, Sizes, frozen_shard_bytes
from torchtune_neuron.utils.pinned import pinned_bytes, slab_layout

_UPDATE_BYTES_PER_SECOND = 20e9  # how fast one process is assumed to sweep host memory
_FUSED = ("q_proj", "k_proj", "v_proj")


def host_bytes(inputs: MemoryInputs) -> int:
    """Returns the host memory that one device's offloaded tensors take."""
    return round(max(_of_model(stage) + _of_activations(stage) for stage in inputs.largest_stages()))


def copied_bytes(inputs: MemoryInputs) -> float:
    """Returns the bytes of weights and gradients that a pass copies under `cpu_offload`, averaged over a step."""
    sizes = Sizes.of(inputs.largest_stages()[0])
    frozen = sum(frozen_shard_bytes(inputs, model) for model in inputs.frozen_models)
    if not inputs.fetches_blocks:
        return frozen + sizes.weights * (2 if inputs.reshards else 1 / inputs.passes) + sizes.gradients
    # Backward fetches the blocks again, except the last two. After a step's first pass, it fetches the gradients too.
    again = (sizes.weights - _embedding_bytes(inputs)) * max(0, 1 - 2 / inputs.architecture.num_layers)
    return frozen + whole_bytes(inputs) + sizes.weights + again + sizes.gradients * (2 - 1 / inputs.passes)


def offload_seconds(inputs: MemoryInputs, hardware: HardwareSection, computing: float) -> float:
    """Returns the time that `cpu_offload` adds to a pass that computes for `computing` seconds.

    It includes the pass's share of the update, which reads the gradients twice and rewrites the weights and the state.
    """
    sizes, speed = Sizes.of(inputs.largest_stages()[0]), hardware.host_gb_per_s * 1e9
    # The embeddings are fetched before anything can be computed.
    waiting = max(_embedding_bytes(inputs) / speed, copied_bytes(inputs) / speed - computing)
    return waiting + (4 * sizes.gradients + 2 * sizes.state) / _UPDATE_BYTES_PER_SECOND / inputs.passes


def _embedding_bytes(inputs: MemoryInputs) -> float:
    size = inputs.compute_size if inputs.lora_spec else inputs.trained_size
    return Counts.of(inputs).embeddings * size / inputs.mesh.weight_shards


def _of_model(inputs: MemoryInputs) -> float:
    if not inputs.cpu_offload:
        return 0
    sizes = Sizes.of(inputs)
    total = _pinned(inputs, inputs.architecture, sizes.weights + sizes.gradients) + sizes.state
    if inputs.fetches_blocks:
        total += whole_bytes(inputs)
    if inputs.starting_weights == "host":
        total += sizes.gradients
    return total + sum(_pinned(inputs, model, frozen_shard_bytes(inputs, model)) for model in inputs.frozen_models)


def _of_activations(inputs: MemoryInputs) -> float:
    if not inputs.offloads_activations:
        return 0
    one_input = pinned_bytes(round(inputs.tokens / inputs.mesh.context * stream_bytes(inputs)))
    # torch keeps the blocks of shorter passes too, and all smaller powers of two together are as large again.
    return 2 * one_input * inputs.architecture.num_layers * inputs.open_passes


def _pinned(inputs: MemoryInputs, model: Architecture, size: float) -> float:
    """Returns the pinned memory for `size` bytes of tensors that are shaped like the model's matrices."""
    matrices = [model.vocab_size * model.hidden_size] * (1 if model.tied else 2) + [model.input_parameters]
    for layer in model.layers:
        by_name = {path: linear.weights for path, linear in layer.projections(model.hidden_size).items()}
        matrices.append(sum(count for path, count in by_name.items() if path.endswith(_FUSED)))
        matrices += [count for path, count in by_name.items() if not path.endswith(_FUSED)]
    if inputs.fetches_blocks:
        scale = size / sum(matrices)
        return sum(slab_layout([round(count * scale) for count in matrices])[0])
    # FSDP pins each shard separately. An element's size is a power of two, so it does not change what rounding adds.
    shards = [-(-count // (inputs.mesh.tensor * inputs.mesh.weight_shards)) for count in matrices]
    return size * sum(map(pinned_bytes, shards)) / sum(shards)
