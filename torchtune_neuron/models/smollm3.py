"""SmolLM3: Llama, with some layers that have no RoPE."""

from dataclasses import replace

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import HFConfig, all_but_every, read_windows, with_mixers
from torchtune_neuron.models.llama2 import read_llama
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.rope import NO_ROPE


def _read(config: HFConfig) -> Architecture:
    plain = read_llama(config)
    # Despite its name, this list has a 1 for each layer that has RoPE.
    listed = config.get("no_rope_layers") or all_but_every(config, config["no_rope_layer_interval"])
    rotates = listed[: plain.num_layers]
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    windows = read_windows(config, window, [not has_rope for has_rope in rotates])
    layers = zip(plain.attentions, windows, rotates, strict=True)
    mixers = (replace(spec, window=size, rope=spec.rope if has_rope else NO_ROPE) for spec, size, has_rope in layers)
    return with_mixers(plain, mixers)


_DEFAULTS = {
    "vocab_size": 128_256, "max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6,
    "no_rope_layer_interval": 4, "tie_word_embeddings": True,
}  # fmt: skip
SMOLLM3 = Family("smollm3", "SmolLM3ForCausalLM", _read, _DEFAULTS)

smollm3_3b = builder(SMOLLM3, (36, 2048, 11_008, 16, 4), max_position_embeddings=65_536, rope_theta=5e6)
