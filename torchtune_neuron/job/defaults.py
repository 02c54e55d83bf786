"""The learning rate and the batch size of a config that sets none. docs/config.md has the rules' sources."""

import math

from torchtune_neuron.config.method import Method
from torchtune_neuron.data.steps import LARGEST_DEFAULT_BATCH
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.lora import LoRASpec

# The power law runs through two published rates: 2e-5 at the width of Llama 3.1 8B, and 3e-4 at that of SmolLM-135M.
_USUAL_WIDTH, _SMALL_WIDTH, _SMALL_FACTOR = 4096, 576, 15
_POWER = math.log(_SMALL_FACTOR) / math.log(_USUAL_WIDTH / _SMALL_WIDTH)
_LARGE_MODEL = 6e9  # parameters
_USUAL_WEIGHT, _LARGE_WEIGHT = 0.02, 0.18  # root mean squares: the common initial one, and SmolLM2's
_WEIGHT_POWER = math.log(_SMALL_FACTOR) / math.log(_LARGE_WEIGHT / _USUAL_WEIGHT)
_HIGHEST_LORA_LR, _USUAL_ALPHA = 2e-3, 32
_SMALLEST_BATCH, _STEPS_AN_EPOCH, _STEPS_WITH_LORA = 8, 100, 200  # an adapter takes large batches less well


def default_lr(method: Method, regime: str, model: Architecture, lora_spec: LoRASpec | None) -> float:
    """The method's rate, and for supervised finetuning a higher one the narrower the model is."""
    usual = method.default_lr[regime]
    if regime == "scratch" or not method.lr_follows_width or model.parameters >= _LARGE_MODEL:
        return usual
    rate = usual * min(max(1, (_USUAL_WIDTH / model.hidden_size) ** _POWER), _SMALL_FACTOR)
    if lora_spec:  # an adapter's step grows with alpha
        rate = min(rate, max(usual, _HIGHEST_LORA_LR * min(1, _USUAL_ALPHA / lora_spec.alpha)))
    return float(f"{rate:.2g}")


def highest_default_lr(method: Method, regime: str, weight_size: float) -> float:
    """The highest rate that suits weights of this root mean square.

    Adam moves a weight by about the rate, whatever its size. SmolLM2's large weights bear the rate of their width,
    while Granite's small ones do better at the usual rate than at any higher one that we tried.
    """
    factor = (weight_size / _USUAL_WEIGHT) ** _WEIGHT_POWER
    return float(f"{method.default_lr[regime] * max(1, factor):.2g}")


def default_batch_size(samples: float, *, with_lora: bool) -> int:
    """The largest power of two that leaves an epoch of `samples` enough steps."""
    size, steps = LARGEST_DEFAULT_BATCH, _STEPS_WITH_LORA if with_lora else _STEPS_AN_EPOCH
    while size > _SMALLEST_BATCH and samples < size * steps:
        size //= 2
    return size
