"""Phi-3 and Phi-4. They store q, k and v as one matrix, and gate and up as another."""

import math

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import (
    HFConfig,
    head_dim,
    layer_count,
    read_rope,
    rope_parameters,
    shared_architecture,
    with_feed_forward,
)
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.layer_specs import MLPSpec
from torchtune_neuron.modules.rope import StretchedRoPE
from torchtune_neuron.utils.errors import UserError


def _read(config: HFConfig) -> Architecture:
    scaling = rope_parameters(config)
    is_long = scaling.get("rope_type", scaling.get("type")) in ("longrope", "su", "yarn")
    options = _within_original_length(config, scaling) if is_long else {"rope": read_rope(config, may_be_partial=True)}
    attention = {"rope": options.pop("rope"), "is_packed": True}
    windows = (config.get("sliding_window"),) * layer_count(config)
    plain = shared_architecture(config, attention=attention, windows=windows, **options)
    mlp = MLPSpec(width=plain.intermediate_size, is_packed=True)
    return with_feed_forward(plain, mlp, None)


def _within_original_length(config: HFConfig, scaling: HFConfig) -> HFConfig:
    """Reads LongRoPE with its short factors only, and limits the model to its original length.

    A longer sequence would rotate its first tokens differently, so it could not share a prefix with a shorter one.
    """
    length = config["original_max_position_embeddings"]
    factor = max(1, scaling.get("factor") or config["max_position_embeddings"] / length)
    rope = StretchedRoPE(
        dim=int(head_dim(config) * scaling.get("partial_rotary_factor", 1)),
        base=scaling.get("rope_theta", 1e4),
        factors=tuple(scaling["short_factor"]),
        amplitude=scaling.get("attention_factor") or math.sqrt(1 + math.log(factor) / math.log(length)),
    )
    if 2 * len(rope.factors) != rope.dim:
        raise UserError(f"short_factor must have {rope.dim // 2} values")
    return {"rope": rope, "max_seq_len": length, "context_is_limit": True}


_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
PHI3 = Family("phi3", "Phi3ForCausalLM", _read, _DEFAULTS)

phi3_mini_4k = builder(PHI3, (32, 3072, 8192, 32, 32), vocab_size=32_064, sliding_window=2047)
phi4_14b = builder(
    PHI3, (40, 5120, 17_920, 40, 10), vocab_size=100_352, max_position_embeddings=16_384, rope_theta=250_000.0
)
