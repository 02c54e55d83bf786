"""Maps torchtune's recipe and config names to ours, and refuses the features that we lack."""

import re
from pathlib import Path
from typing import NamedTuple, NoReturn

from torchtune_neuron.utils.catalog import CONFIGS
from torchtune_neuron.utils.errors import UserError

RECIPE_ALIASES = {
    "lora_finetune_single_device": "full_finetune_single_device",
    "lora_finetune_distributed": "full_finetune_distributed",
    "lora_dpo_single_device": "dpo",
    "lora_dpo_distributed": "dpo",
    "full_dpo_distributed": "dpo",
    "knowledge_distillation_single_device": "distill",
    "knowledge_distillation_distributed": "distill",
}
_MISSING = {
    "qat|quantize": (
        "torchtune's quantization-aware training (QAT) or torchao's quantizers, whose formats we do not export. Use "
        "the matching config without a quantizer, and add qat=q4_0. Then `tune export` writes GGUF or w4a16"
    ),
    "ppo|grpo": "PPO, or torchtune's configs for GRPO. Use the grpo recipe, or dpo for preference data",
    "vision": "vision models",
    "eval": "evaluation configs. Use `tune eval`",
    "generat": "generation configs. Use `tune generate`",
}
_NAME = re.compile(r"(?P<family>\w+)/(?:(?P<teacher>[\d.]+)B?_to_)?(?P<size>[\d.]+)B_(?P<job>\w+)")


class Alias(NamedTuple):
    name: str  # the name of our config
    overrides: list[str]


def refuse(feature: str) -> NoReturn:
    raise UserError(f"torchtune-neuron does not support {feature}.")


def refuse_missing_recipe(name: str) -> None:
    for pattern, feature in _MISSING.items():
        if re.search(pattern, name, re.IGNORECASE):
            refuse(feature)


def refuse_by_word(word: str) -> NoReturn:
    refuse(next(feature for pattern, feature in _MISSING.items() if word in pattern))


def config_alias(name: str) -> Alias | None:
    """Returns our equivalent of a torchtune config name such as `gemma/2B_full`, or None if there is none."""
    if Path(name).exists() or not re.fullmatch(r"\w+/[\w.]+", name) or name.endswith((".yaml", ".yml")):
        return None
    refuse_missing_recipe(name)
    if not (parts := _NAME.fullmatch(name)):
        return None
    job, ours = parts["job"], f"{parts['family']}_{parts['size'].replace('.', '_')}b"
    implied = {"dora": "lora.dora=true", "q[ld]ora": "lora.quantize_base=true", "ora": "lora.rank=16"}
    overrides = [override for pattern, override in implied.items() if re.search(pattern, job)]
    if "dpo" in job:
        overrides += ["dataset=trl-lib/ultrafeedback_binarized", "dpo.beta=0.1"]
    if parts["teacher"]:
        teacher = "meta-llama/Llama-3.1-8B-Instruct" if "llama" in ours else "Qwen/Qwen2-1.5B-Instruct"
        overrides.append(f"distill.teacher={teacher}")
    return Alias(ours, overrides) if ours in CONFIGS.built_in() else None
