"""Gemma."""

from typing import Any

from torchtune_neuron.models.family import Family, builder
from torchtune_neuron.models.hf_config import HFConfig, attention_biases, read_activation, shared_architecture
from torchtune_neuron.modules import Architecture
from torchtune_neuron.utils.errors import UserError


def read_gemma(config: HFConfig, attention: dict[str, Any] | None = None, **options: Any) -> Architecture:
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise UserError("a model with bidirectional attention is not a decoder")
    # The first Gemmas' configs say `gelu`, but the models were trained with its tanh form.
    activation = config.get("hidden_activation") or config.get("hidden_act") or "gelu"
    options.setdefault("norm_offset", 1.0)
    return shared_architecture(
        config,
        activation=read_activation("gelu_pytorch_tanh" if activation == "gelu" else activation),
        attention=attention_biases(config) | (attention or {}),
        embedding_scale=config["hidden_size"] ** 0.5,
        **options,
    )


DEFAULTS = {"vocab_size": 256_000, "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}
GEMMA = Family("gemma", "GemmaForCausalLM", read_gemma, DEFAULTS | {"num_key_value_heads": 16}, is_respelled=True)
_GEMMA = GEMMA | {"hidden_act": "gelu_pytorch_tanh"}

gemma_2b = builder(_GEMMA, (18, 2048, 16_384, 8, 1))
gemma_7b = builder(_GEMMA, (28, 3072, 24_576, 16, 16))
