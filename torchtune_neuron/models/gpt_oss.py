"""gpt-oss: attention sinks, and experts with biases and a clamped gate."""

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import (
    HFConfig,
    all_but_every,
    attention_biases,
    read_experts,
    read_windows,
    shared_architecture,
    with_feed_forward,
)
from torchtune_neuron.modules import Architecture

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _read(config: HFConfig) -> Architecture:
    plain = shared_architecture(
        config | {"rope_parameters": config.get("rope_parameters") or _YARN},
        windows=read_windows(config, config["sliding_window"], all_but_every(config, 2)),
        attention=attention_biases(config) | {"has_sinks": True},
        renames={"routed": "mlp"},
    )
    clamp = config["swiglu_limit"], config["swiglu_alpha"]
    experts = read_experts(config, "intermediate_size", bias=True, is_transposed=True, clamp=clamp)
    return with_feed_forward(plain, None, experts)


_DEFAULTS = {
    "vocab_size": 201_088, "max_position_embeddings": 131_072, "num_key_value_heads": 8, "head_dim": 64,
    "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000.0, "attention_bias": True, "num_experts": 128,
    "num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702,
}  # fmt: skip
GPT_OSS = Family("gpt_oss", "GptOssForCausalLM", _read, _DEFAULTS)

gpt_oss_20b = builder(GPT_OSS, (24, 2880, 2880, 64, 8), num_experts=32)
gpt_oss_120b = builder(GPT_OSS, (36, 2880, 2880, 64, 8))
