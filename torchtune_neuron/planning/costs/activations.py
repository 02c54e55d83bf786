"""The bytes that each kind of layer keeps for backward, and that its backward takes for a while."""

from torchtune_neuron.modules.layer_specs import AttentionSpec, DeltaSpec, LayerSpec
from torchtune_neuron.modules.recurrent.chunks import CHUNK
from torchtune_neuron.planning.costs.memory_inputs import MemoryInputs

FP32 = 4
_CHUNKED = 1.1  # places in chunks for each slot


def stream_bytes(setup: MemoryInputs) -> float:
    """The bytes of one token's residual stream."""
    size = FP32 if setup.trained_size != setup.compute_size else setup.compute_size
    return setup.architecture.hidden_size / setup.layout.tensor * size


def kept_activations(setup: MemoryInputs) -> tuple[float, float]:
    """What a pass keeps for backward, and the most that one block's backward adds to that."""
    model, stream, narrow = setup.architecture, stream_bytes(setup), setup.compute_size
    reached = model.layers[setup.frozen.first_layers :]
    halves = {layer: (_mixer(setup, layer), _feed_forward(setup, layer)) for layer in set(reached)}
    total, most = setup.tokens * stream, 0.0
    for layer in reached:
        mixer, feed_forward = halves[layer]
        rows = setup.targets if setup.layout.context == 1 and model.runs_on_targets_only(layer) else setup.tokens
        if setup.checkpointing is True:
            kept, again = 0 if setup.offloads_activations else stream, mixer + feed_forward
        else:
            kept, again = (mixer + stream, feed_forward) if setup.checkpointing else (mixer + feed_forward, 0)
        # A layer's own input is kept as it comes from the table and the projection, and as their sum.
        total += rows * kept + setup.tokens * narrow * layer.input_width * (1 + (not setup.lora_spec))
        total += setup.tokens * FP32 * (layer.experts.count if layer.experts else 0)
        # The feed-forward part's backward comes first, and frees what it kept.
        in_mixer = _mixer_backward(setup, layer) - rows * feed_forward * (setup.checkpointing != "selective")
        in_mixer -= rows * again * (setup.checkpointing == "selective")
        in_norm = (setup.kernels != "compiled") * rows * (_norm_backward(setup) - feed_forward)
        most = max(most, total + rows * again + max(in_mixer, in_norm, _feed_forward_backward(setup, layer, rows)))
    return total, max(0, most - total)


def _mixer(setup: MemoryInputs, layer: LayerSpec) -> float:
    """What a block's first half keeps for each token."""
    model, degree, narrow, spec = setup.architecture, setup.layout.tensor, setup.compute_size, layer.mixer
    hidden, is_plain = model.hidden_size, setup.kernels != "compiled"
    numbers, wide = hidden + model.output_norms * hidden / degree, 0.0
    if isinstance(spec, AttentionSpec):
        queries = spec.num_heads * spec.head_dim / degree
        keys = max(1, spec.num_kv_heads / degree) * spec.head_dim * (spec.kv_source is None)
        numbers += 2 * queries + 2 * keys + bool(spec.qk_norm) * (queries + keys) + spec.normalises_values * keys
        numbers += (2 * bool(spec.gate) + spec.has_sinks) * queries
        numbers += (setup.layout.context > 1) * queries  # the result, by heads and again by slots
        wide = setup.score_bytes * spec.num_heads / degree
    elif isinstance(spec, DeltaSpec):
        values = spec.value_heads * spec.value_dim
        numbers += ((not setup.lora_spec) + 2) * spec.channels + (3 + 2 * is_plain) * values
    else:
        numbers += (5 + (not setup.lora_spec)) * hidden
    return stream_bytes(setup) + narrow * (numbers + _adapters(setup, layer, spec.name)) + wide


def _feed_forward(setup: MemoryInputs, layer: LayerSpec) -> float:
    """What a block's second half keeps for each token."""
    model, degree, narrow = setup.architecture, setup.layout.tensor, setup.compute_size
    hidden, wide = model.hidden_size, stream_bytes(setup)
    # Gate, up and their product; plain autograd keeps the activation too.
    is_plain = setup.kernels == "plain"
    numbers = hidden + model.output_norms * hidden / degree + _adapters(setup, layer, "mlp", "routed", "layer_input")
    numbers += (3 + is_plain) * layer.mlp.width / degree if layer.mlp else 0
    if experts := layer.experts:
        inner = 3 + (4 if experts.clamp else 2) * is_plain + 3 * bool(experts.clamp and setup.kernels == "in place")
        keeps_inputs = not setup.lora_spec or "experts" in setup.lora_spec.targets
        numbers += experts.top_k * (inner * experts.width + keeps_inputs * hidden)
        numbers += hidden * (2 if experts.has_own_norms else bool(layer.mlp))
        wide += FP32 * hidden * (not setup.lora_spec and narrow < FP32) * (1 + bool(layer.mlp))
    if layer.input_width:
        numbers += 2 * hidden + 3 * layer.input_width
    return wide + narrow * numbers


def _adapters(setup: MemoryInputs, layer: LayerSpec, *parts: str) -> float:
    """The numbers that the adapters in some parts of a block keep for each token."""
    model, lora_spec, degree, total = setup.architecture, setup.lora_spec, setup.layout.tensor, 0.0
    for path, each in layer.projections(model.hidden_size).items():
        if lora_spec and path.startswith(parts) and model.target_of(path) in lora_spec.targets:
            is_output = path.endswith(("o_proj", "down_proj"))
            outputs, inputs = (
                (each.outputs, each.inputs / degree) if is_output else (each.outputs / degree, each.inputs)
            )
            uses = layer.experts.top_k if layer.experts and each.experts > 1 else 1
            total += uses * lora_spec.rank + lora_spec.dora * outputs + bool(lora_spec.dropout) * 2 * inputs
    return total


def _norm_backward(setup: MemoryInputs) -> float:
    """The bytes for each token that an uncompiled norm's backward holds: four copies in fp32, and three gradients."""
    return setup.architecture.hidden_size / setup.layout.tensor * (4 * FP32 + 3 * setup.compute_size)


def _mixer_backward(setup: MemoryInputs, layer: LayerSpec) -> float:
    spec = layer.mixer
    if isinstance(spec, AttentionSpec):
        return 2 * setup.tokens * setup.score_bytes * setup.scores_at_once * spec.num_heads / setup.layout.tensor
    if isinstance(spec, DeltaSpec):  # the rule is computed again
        size = FP32 if setup.is_fp16 else setup.compute_size
        for_each_head = 6 * (size + 1) * (spec.key_dim + spec.value_dim) + 6 * FP32 * CHUNK
        return setup.tokens * _CHUNKED * spec.value_heads * for_each_head
    return 0


def _feed_forward_backward(setup: MemoryInputs, layer: LayerSpec, rows: int) -> float:
    hidden, narrow = setup.architecture.hidden_size, setup.compute_size
    inner = layer.mlp.width / setup.layout.tensor if layer.mlp else 0
    numbers, matrix = 2 * inner + 2 * hidden, inner * hidden
    if experts := layer.experts:
        numbers = max(numbers, experts.top_k * (3 * experts.width + hidden * (1 + bool(setup.lora_spec))))
        numbers += 2 * experts.top_k * hidden * (setup.layout.expert > 1)  # as they are sent and received
        matrix = 2 * experts.count * experts.width * hidden / setup.layout.expert
    if not setup.lora_spec:
        return (rows * numbers + matrix) * narrow
    return rows * numbers * narrow + setup.lora_spec.quantize_base * matrix * (narrow + 2 * (not layer.experts))
