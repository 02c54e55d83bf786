"""Llama: the config reader for every version, and Llama 2's builders."""

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import HFConfig, attention_biases, shared_architecture, with_feed_forward
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.layer_specs import MLPSpec


def read_llama(config: HFConfig) -> Architecture:
    plain = shared_architecture(config, attention=attention_biases(config))
    return with_feed_forward(plain, MLPSpec(width=plain.intermediate_size, bias=config.get("mlp_bias", False)), None)


LLAMA = Family("llama", "LlamaForCausalLM", read_llama, {"max_position_embeddings": 2048}, is_respelled=True)
_LLAMA2 = LLAMA | {"vocab_size": 32_000, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

llama2_7b = builder(_LLAMA2, (32, 4096, 11_008, 32, 32))
llama2_13b = builder(_LLAMA2, (40, 5120, 13_824, 40, 40))
llama2_70b = builder(_LLAMA2, (80, 8192, 28_672, 64, 8))
