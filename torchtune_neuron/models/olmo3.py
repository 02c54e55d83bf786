"""OLMo 3: attention and the MLP have output norms only, and queries and keys are normalised across all heads."""

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import (
    HFConfig,
    all_but_every,
    attention_biases,
    read_rope,
    read_windows,
    shared_architecture,
    with_window_rope,
)
from torchtune_neuron.modules import Architecture


def _read(config: HFConfig) -> Architecture:
    plain = shared_architecture(
        config,
        windows=read_windows(config, config["sliding_window"], all_but_every(config, 4)),
        attention=attention_biases(config) | {"rope": read_rope(config, "full_attention"), "qk_norm": "all heads"},
        input_norms=False,
        output_norms=True,
    )
    return with_window_rope(plain, read_rope(config, "sliding_attention"))


_DEFAULTS = {
    "max_position_embeddings": 2048, "sliding_window": 4096, "rms_norm_eps": 1e-5, "rope_theta": 500_000.0,
    "attention_bias": False,
}  # fmt: skip
OLMO3 = Family("olmo3", "Olmo3ForCausalLM", _read, _DEFAULTS)

_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
_OLMO3 = OLMO3 | {"vocab_size": 100_278, "max_position_embeddings": 65_536, "rms_norm_eps": 1e-6, "rope_scaling": _YARN}

olmo3_7b = builder(_OLMO3, (32, 4096, 11_008, 32, 32))
olmo3_32b = builder(_OLMO3, (64, 5120, 27_648, 40, 8))
