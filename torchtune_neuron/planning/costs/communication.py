"""How long a device waits for the others in one pass, by a model of its links."""

from torchtune_neuron.config.schema import HardwareSection
from torchtune_neuron.modules.mixer import FP32
from torchtune_neuron.planning.costs.memory_inputs import MemoryInputs

_NODE = 8  # devices, unless the profile says
_NEVER_HIDDEN = 0.1  # the share of FSDP's transfers that computing does not cover


def waiting_seconds(inputs: MemoryInputs, hardware: HardwareSection, trained: int, computing: float) -> float:
    """`computing` is the pass's own seconds on a device, and `trained` the number of trained parameters."""
    model, mesh, narrow = inputs.architecture, inputs.mesh, inputs.compute_size
    link, network = (1e9 * (each or 1) for each in (hardware.link_gb_per_s, hardware.network_gb_per_s))
    node = hardware.devices or _NODE

    def seconds(size: float, ranks: int, stride: int, *, is_ring: bool = True) -> float:
        """For a collective over `size` bytes, among `ranks` devices that lie `stride` apart."""
        # A ring leaves a node over all its members' adapters. In an all-to-all each has only its own.
        across = min(link, network * max(1, node // stride)) if is_ring else network
        return size * (ranks - 1) / ranks / (link if ranks * stride <= node else across)

    experts = sum(each.weights for _, each in model.linear_layers if each.experts > 1)
    gathers = 2 if inputs.reshards else 1 / inputs.passes
    each_weight = (gathers * narrow + FP32 * trained / model.parameters) / mesh.tensor / mesh.pipeline
    shards, ranks = mesh.weight_shards, mesh.expert
    sharded = seconds((model.parameters - experts) * each_weight, shards, mesh.tensor)
    sharded += seconds(experts / ranks * each_weight, shards // ranks, ranks)
    stride = shards * mesh.tensor
    sharded += seconds(2 * FP32 * trained / stride / mesh.pipeline / inputs.passes, mesh.replicate, stride)

    # Activations travel in forward and in backward, and once more if they are recomputed.
    row = inputs.tokens / mesh.context * narrow * (2 + (inputs.checkpointing is True)) / mesh.pipeline
    mixed = routed = 0
    for layer in model.layers:
        mixed += layer.mixer.exchanged_numbers(model.hidden_size, mesh.context) if layer.mixer else 0
        routed += 2 * layer.experts.top_k * model.hidden_size if layer.experts else 0
    blocking = seconds(4 * model.num_layers * model.hidden_size * row, mesh.tensor, 1)
    blocking += seconds(mixed * row / mesh.tensor, mesh.context, mesh.tensor, is_ring=False)
    blocking += seconds(routed * row, ranks, 1, is_ring=False)
    stream = inputs.tokens / mesh.context / mesh.tensor * model.hidden_size * narrow
    blocking += 2 * stream / (link if mesh.devices <= node else network) * (mesh.pipeline > 1)
    return blocking + max(_NEVER_HIDDEN * sharded, sharded - computing)
