"""The text models of Qwen2.5-VL and Qwen3-VL, which are Qwen 2 and Qwen 3 under other names."""

from torchtune_neuron.models.family import Family
from torchtune_neuron.models.hf_config import HFConfig, rope_parameters
from torchtune_neuron.models.qwen2 import read_qwen2
from torchtune_neuron.models.qwen3 import QWEN3
from torchtune_neuron.modules import Architecture


def _read_qwen2_5_vl(config: HFConfig) -> Architecture:
    scaling = rope_parameters(config)
    if scaling.get("rope_type", scaling.get("type")) == "mrope":  # for text, M-RoPE is plain RoPE
        config = config | {"rope_scaling": scaling | {"rope_type": "default"}}
    return read_qwen2(config)


_QWEN2_5 = {
    "vocab_size": 152_064, "max_position_embeddings": 32_768, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
    "rope_theta": 1e6, "max_window_layers": 80,
}  # fmt: skip
_QWEN3 = {
    "vocab_size": 151_936, "max_position_embeddings": 128_000, "num_key_value_heads": 32, "head_dim": 128,
    "rope_theta": 5e5,
}  # fmt: skip
QWEN2_5_VL = Family("qwen2_5_vl_text", "Qwen2_5_VLTextModel", _read_qwen2_5_vl, _QWEN2_5)
QWEN3_VL = Family("qwen3_vl_text", "Qwen3VLTextModel", QWEN3.read, _QWEN3)
