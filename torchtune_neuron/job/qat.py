"""Turns the key `qat` into the rounding that a model is trained through."""

from torchtune_neuron.config.schema import Config, built_in_value
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.formats.grids import GRIDS, Rounding
from torchtune_neuron.modules.lora import HEAD_TARGET, LoRASpec
from torchtune_neuron.utils.errors import UserError


def configured_rounding(config: Config, dtype: str, model: Architecture, lora: LoRASpec | None) -> Rounding | None:
    if not (name := built_in_value(config, "qat")):
        return None
    if not model.head.writes_text:
        raise UserError(f"qat trains a model for a GGUF file, and {model.head.description} has none. Remove it.")
    if any(layer.experts and layer.experts.is_transposed for layer in model.layers):
        raise UserError("qat does not support this model, whose experts are stored transposed. Remove it.")
    conflicts = {"fp8": built_in_value(config, "fp8")}
    if lora:
        conflicts |= {"lora.dropout": lora.dropout, "lora.dora": lora.dora}
        conflicts |= {
            "lora.quantize_base": not lora.base_format.is_exact,
            f"LoRA on {HEAD_TARGET}": HEAD_TARGET in lora.targets,
        }
    for what, is_set in conflicts.items():
        if is_set:
            raise UserError(f"qat cannot be combined with {what}. Remove one of them.")
    return Rounding(GRIDS[name], PRECISIONS[dtype].computed)
