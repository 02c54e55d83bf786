"""Gemma 2."""

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.gemma import DEFAULTS, read_gemma
from torchtune_neuron.models.hf_config import HFConfig, all_but_every, read_windows
from torchtune_neuron.modules import Architecture


def read_gemma2(config: HFConfig, period: int = 2) -> Architecture:
    return read_gemma(
        config,
        windows=read_windows(config, config["sliding_window"], all_but_every(config, period)),
        output_norms=True,
        attention={"scale": config["query_pre_attn_scalar"] ** -0.5, "cap": config.get("attn_logit_softcapping")},
        logit_cap=config.get("final_logit_softcapping"),
    )


SIZES = DEFAULTS | {
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
    "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096,
}  # fmt: skip
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GEMMA2 = Family("gemma2", "Gemma2ForCausalLM", read_gemma2, SIZES | _CAPS, is_respelled=True)

gemma2_2b = builder(GEMMA2, (26, 2304, 9216, 8, 4))
gemma2_9b = builder(GEMMA2, (42, 3584, 14_336, 16, 8))
gemma2_27b = builder(GEMMA2, (46, 4608, 36_864, 32, 16), head_dim=128, query_pre_attn_scalar=144)
