"""Gemma 3, the text models."""

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.gemma2 import SIZES, read_gemma2
from torchtune_neuron.models.hf_config import HFConfig, with_attention, with_window_rope
from torchtune_neuron.modules import Architecture, RoPE


def _read(config: HFConfig) -> Architecture:
    gemma2 = read_gemma2(config, config.get("sliding_window_pattern") or config.get("_sliding_window_pattern") or 6)
    local = RoPE(dim=gemma2.head_dim, base=config["rope_local_base_freq"])
    return with_window_rope(with_attention(gemma2, qk_norm="each head"), local)


_DEFAULTS = {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
GEMMA3 = Family("gemma3_text", "Gemma3ForCausalLM", _read, SIZES | _DEFAULTS, is_respelled=True)
_SMALL = GEMMA3 | {
    "vocab_size": 262_144,
    "max_position_embeddings": 32_768,
    "sliding_window": 512,
}
_LARGE = GEMMA3 | {
    "sliding_window": 1024,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}

gemma3_270m = builder(_SMALL, (18, 640, 2048, 4, 1))
gemma3_1b = builder(_SMALL, (26, 1152, 6912, 4, 1))
gemma3_4b = builder(_LARGE, (34, 2560, 10_240, 8, 4))
gemma3_12b = builder(_LARGE, (48, 3840, 15_360, 16, 8))
gemma3_27b = builder(_LARGE, (62, 5376, 21_504, 32, 16), head_dim=128, query_pre_attn_scalar=168)
