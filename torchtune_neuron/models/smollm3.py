"""SmolLM3: Llama, with some layers that have no RoPE."""

from dataclasses import replace

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import HFConfig, all_but_every, read_windows, with_mixers
from torchtune_neuron.models.llama2 import read_llama
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.rope import NO_ROPE


def _read(config: HFConfig) -> Architecture:
    plain = read_llama(config)
    # In spite of its name, the list has a 1 where a layer has RoPE.
    rotates = (config.get("no_rope_layers") or all_but_every(config, config["no_rope_layer_interval"]))[
        : plain.num_layers
    ]
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    layers = zip(plain.attentions, read_windows(config, window, [not each for each in rotates]), rotates, strict=True)
    mixers = (replace(each, window=size, rope=each.rope if turns else NO_ROPE) for each, size, turns in layers)
    return with_mixers(plain, mixers)


_DEFAULTS = {
    "vocab_size": 128_256, "max_position_embeddings": 32_768, "num_key_value_heads": 4, "rope_theta": 2e6,
    "no_rope_layer_interval": 4, "tie_word_embeddings": True,
}  # fmt: skip
SMOLLM3 = Family("smollm3", "SmolLM3ForCausalLM", _read, _DEFAULTS)

smollm3_3b = builder(SMOLLM3, (36, 2048, 11_008, 16, 4), max_position_embeddings=65_536, rope_theta=5e6)
