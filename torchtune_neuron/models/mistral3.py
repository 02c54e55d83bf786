"""The text models of Mistral 3: Ministral 3, and Mistral Small 3.1 and 3.2."""

from dataclasses import replace

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import HFConfig, rope_parameters, with_attention
from torchtune_neuron.models.mistral import MISTRAL, read_mistral
from torchtune_neuron.modules import Architecture

_YARN = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384,
    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip


def _read(config: HFConfig) -> Architecture:
    config = config | {"rope_parameters": config.get("rope_parameters") or _YARN}
    plain, scaling = read_mistral(config), rope_parameters(config)
    growth = scaling["llama_4_scaling_beta"], scaling["original_max_position_embeddings"]
    return with_attention(plain, rope=replace(plain.attentions[0].rope, query_growth=growth if growth[0] else None))


_DEFAULTS = {
    "vocab_size": 131_072, "max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128,
    "rms_norm_eps": 1e-5, "sliding_window": None,
}  # fmt: skip
MINISTRAL3 = Family("ministral3", "Ministral3ForCausalLM", _read, _DEFAULTS)

ministral3_3b = builder(MINISTRAL3, (26, 3072, 9216, 32, 8), tie_word_embeddings=True)
ministral3_8b = builder(MINISTRAL3, (34, 4096, 14_336, 32, 8))
ministral3_14b = builder(MINISTRAL3, (40, 5120, 16_384, 32, 8), rope_parameters=_YARN | {"rope_theta": 1e9})
mistral_small_24b = builder(
    MISTRAL | _DEFAULTS, (40, 5120, 32_768, 32, 8), max_position_embeddings=131_072, rope_theta=1e9
)
