"""Qwen 2."""

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import HFConfig, layer_count, read_windows, shared_architecture
from torchtune_neuron.modules import Architecture


def read_qwen2(config: HFConfig) -> Architecture:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    slides = [index >= config.get("max_window_layers", 28) for index in range(layer_count(config))]
    return shared_architecture(config, attention={"qkv_bias": True}, windows=read_windows(config, window, slides))


QWEN2_FAMILY = Family("qwen2", "Qwen2ForCausalLM", read_qwen2, is_respelled=True)
QWEN2 = QWEN2_FAMILY | {"vocab_size": 152_064, "max_position_embeddings": 32_768, "rope_theta": 1e6}
SMALL = QWEN2 | {"vocab_size": 151_936, "tie_word_embeddings": True}

qwen2_0_5b = builder(SMALL, (24, 896, 4864, 14, 2))
qwen2_1_5b = builder(SMALL, (28, 1536, 8960, 12, 2))
qwen2_7b = builder(QWEN2, (28, 3584, 18_944, 28, 4))
