"""Muse Glimmer: gated attention, weightless norms, and some layers without RoPE."""

from dataclasses import replace

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import (
    HFConfig,
    attention_biases,
    head_dim,
    layer_count,
    read_activation,
    read_windows,
    shared_architecture,
    with_mixers,
)
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.rope import NO_ROPE
from torchtune_neuron.utils.errors import UserError


def _read(config: HFConfig) -> Architecture:
    slides = [(config["num_hidden_layers"] - 1 - index) % 4 > 0 for index in range(layer_count(config))]
    scale = config["qk_scale_factor"] * head_dim(config) ** -0.5
    plain = shared_architecture(
        config,
        windows=read_windows(config, config["sliding_window"], slides),
        activation=read_activation(config["hidden_activation"]),
        attention=attention_biases(config) | {"scale": scale, "qk_norm": "weightless", "gate": "gate_proj"},
        output_norms=True,
        output_norm_eps=config["post_norm_eps"],
        norm_offset=1.0,
        final_norm_offset=0.0,
        normalises_embedding=True,
        logit_scale=config["output_multiplier"],
        logit_cap=config["final_logit_softcapping"],
    )
    theta = plain.attentions[0].rope.base
    bases = config.get("layer_rope_theta") or [theta if is_sliding else 0 for is_sliding in slides]
    if len(bases) != len(slides) or not set(bases) <= {0, theta}:
        raise UserError("layer_rope_theta must be 0 or rope_theta for each layer")
    layers = zip(plain.attentions, bases, strict=True)
    mixers = (spec if base else replace(spec, rope=NO_ROPE) for spec, base in layers)
    return with_mixers(plain, mixers)


_DEFAULTS = {
    "vocab_size": 202_048, "max_position_embeddings": 131_072, "num_key_value_heads": 2, "head_dim": 128,
    "hidden_activation": "silu", "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "attention_bias": False,
    "sliding_window": 2048, "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87, "output_multiplier": 26**-0.5,
}  # fmt: skip
MUSE_GLIMMER = Family("muse_glimmer_text", "MuseGlimmerTextModel", _read, _DEFAULTS)

muse_glimmer_30b = builder(MUSE_GLIMMER, (52, 6656, 19_968, 32, 2), rope_theta=500_000.0)
