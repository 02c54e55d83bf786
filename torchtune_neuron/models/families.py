"""Finds the family of a config.json, also inside a multimodal wrapper."""

from dataclasses import replace

from torchtune_neuron.models import (
    gemma,
    gemma2,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama2,
    mistral,
    mistral3,
    mixtral,
    muse_glimmer,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from torchtune_neuron.models.hf_config import HFConfig
from torchtune_neuron.modules import Architecture
from torchtune_neuron.utils.errors import UserError

FAMILIES = {
    family.model_type: family
    for family in (
        llama2.LLAMA, mistral.MISTRAL, mistral.MINISTRAL, mistral3.MINISTRAL3, mixtral.MIXTRAL, gemma.GEMMA,
        gemma2.GEMMA2, gemma3.GEMMA3, gemma4.GEMMA4, gemma4.GEMMA4_UNIFIED, qwen2.QWEN2_FAMILY, qwen3.QWEN3,
        qwen3.QWEN3_MOE, qwen3_5.QWEN3_5, qwen3_5.QWEN3_5_MOE, qwen3_5.QWEN3_NEXT, granite.GRANITE, granite.GRANITE_MOE,
        gpt_oss.GPT_OSS, muse_glimmer.MUSE_GLIMMER, smollm3.SMOLLM3, olmo3.OLMO3, phi3.PHI3, lfm2.LFM2,
    )
}  # fmt: skip
# Each wrapper, and the type of its text model where `text_config` names none.
WRAPPERS = {"mistral3": "mistral"} | {kind.removesuffix("_text"): kind for kind in FAMILIES if kind.endswith("_text")}
# The classes of transformers that score a text, without their common ending.
_SCORING = {
    "llama": "Llama", "mistral": "Mistral", "ministral": "Ministral", "ministral3": "Ministral3", "mixtral": "Mixtral",
    "gemma": "Gemma", "gemma2": "Gemma2", "gemma3": "Gemma3", "gemma3_text": "Gemma3Text", "qwen2": "Qwen2",
    "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "qwen3_next": "Qwen3Next", "qwen3_5": "Qwen3_5",
    "qwen3_5_text": "Qwen3_5Text", "gpt_oss": "GptOss", "smollm3": "SmolLM3", "olmo3": "Olmo3", "phi3": "Phi3",
}  # fmt: skip
_SCORES = "ForSequenceClassification"
_QUANTIZED = ("fp8", "mxfp4", "bitsandbytes")


def read_architecture(config: HFConfig, origin: str = "config.json") -> Architecture:
    """Reads a config.json. The result's `hf_config` is that of the text model alone."""
    kind = str(config.get("model_type"))
    _require_readable(config, origin)
    scores = _SCORES in str(config.get("architectures"))
    if scores and len(config.get("id2label") or range(config.get("num_labels", 2))) != 1:
        raise UserError(f"{origin}: a classifier with several labels is not supported, only a reward model with one.")
    if kind in WRAPPERS:
        if not isinstance(text := config.get("text_config"), dict):
            raise UserError(f"{origin} has no 'text_config'.")
        outer = ("eos_token_id", "dtype", "torch_dtype", "tie_word_embeddings")
        kind = str(text.get("model_type") or WRAPPERS[kind]) if kind == "mistral3" else WRAPPERS[kind]
        config = text | {key: config[key] for key in outer if config.get(key) is not None} | {"model_type": kind}
    if kind not in FAMILIES:
        known = dict.fromkeys(each.removesuffix("_text") for each in [*FAMILIES, *WRAPPERS])
        raise UserError(f"{origin}: model_type '{kind}' is not supported. These are: {', '.join(known)}.")
    found = FAMILIES[kind].architecture({k: v for k, v in config.items() if k != "quantization_config"}, origin)
    return with_score(found) if scores else found


def with_score(architecture: Architecture) -> Architecture:
    return replace(architecture, has_score=True, tied=True, logit_cap=None, logit_scale=1.0)


def scoring_config(model_type: str) -> HFConfig:
    """The keys with which transformers loads a model of this type as a reward model."""
    if model_type not in _SCORING:
        raise UserError(
            f"transformers has no reward model of the type {model_type}, so nothing could load it. "
            f"These types have one: {', '.join(_SCORING)}."
        )
    return {"architectures": [_SCORING[model_type] + _SCORES], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def quantization_of(config: HFConfig) -> HFConfig:
    text = config.get("text_config")
    found = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config")) or {}
    return found if isinstance(found, dict) else {"quant_method": found}


def _require_readable(config: HFConfig, origin: str) -> None:
    if not (quantization := quantization_of(config)):
        return
    is_8_bit = quantization.get("load_in_8bit")
    method = quantization.get("quant_method", "bitsandbytes" if quantization.get("load_in_4bit") else None)
    if method not in _QUANTIZED or is_8_bit:
        raise UserError(
            f"{origin}: the weights are quantized by {'8-bit ' * bool(is_8_bit)}{method or 'an unknown method'}. FP8, "
            "MXFP4 and 4-bit bitsandbytes can be read. Use the original model, with lora.quantize_base=true."
        )
