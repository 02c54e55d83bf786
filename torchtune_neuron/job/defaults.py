"""The default learning rate and batch size. docs/config.md explains the rules and gives their sources."""

import math

from torchtune_neuron.config.method import Method
from torchtune_neuron.data.steps import LARGEST_DEFAULT_BATCH
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.lora import LoRASpec

MOST_CURVE_POINTS, _FEWEST_CURVE_POINTS, _LEAST_STEPS_OF_A_CURVE = 10, 6, 20
# A power law through two published learning rates: 2e-5 at Llama 3.1 8B's hidden size, and 3e-4 at SmolLM-135M's.
_USUAL_WIDTH, _SMALL_WIDTH, _SMALL_FACTOR = 4096, 576, 15
_POWER = math.log(_SMALL_FACTOR) / math.log(_USUAL_WIDTH / _SMALL_WIDTH)
_LARGE_MODEL = 6e9  # parameters
_USUAL_WEIGHT, _LARGE_WEIGHT = 0.02, 0.18  # root mean squares of weights: the usual initialization, and SmolLM2
_WEIGHT_POWER = math.log(_SMALL_FACTOR) / math.log(_LARGE_WEIGHT / _USUAL_WEIGHT)
_HIGHEST_LORA_LR, _USUAL_ALPHA = 2e-3, 32
_SMALLEST_BATCH, _STEPS_AN_EPOCH, _STEPS_WITH_LORA = 8, 100, 200  # LoRA tolerates large batches less well


def default_lr(method: Method, regime: str, model: Architecture, lora_spec: LoRASpec | None) -> float:
    """Returns the method's usual learning rate. In supervised finetuning, a smaller hidden size raises it."""
    usual = method.default_lr[regime]
    if regime == "scratch" or not method.lr_follows_width or model.parameters >= _LARGE_MODEL:
        return usual
    lr = usual * min(max(1, (_USUAL_WIDTH / model.hidden_size) ** _POWER), _SMALL_FACTOR)
    if lora_spec:  # an adapter's update grows with alpha
        lr = min(lr, max(usual, _HIGHEST_LORA_LR * min(1, _USUAL_ALPHA / lora_spec.alpha)))
    return float(f"{lr:.2g}")


def highest_default_lr(method: Method, regime: str, weight_size: float) -> float:
    """Returns the highest default learning rate that suits weights of this root mean square.

    Adam moves a weight by about the learning rate, whatever the weight's size. SmolLM2's large weights tolerate the
    learning rate for their hidden size. Granite's small weights do better at the usual learning rate than at any
    higher one that we tried.
    """
    factor = (weight_size / _USUAL_WEIGHT) ** _WEIGHT_POWER
    return float(f"{method.default_lr[regime] * max(1, factor):.2g}")


def default_batch_size(samples: float, *, with_lora: bool) -> int:
    """Returns the largest power of two that still gives an epoch of `samples` enough steps."""
    size, steps = LARGEST_DEFAULT_BATCH, _STEPS_WITH_LORA if with_lora else _STEPS_AN_EPOCH
    while size > _SMALLEST_BATCH and samples < size * steps:
        size //= 2
    return size


def curve_period(steps: int, trained_samples: int, validation_samples: int) -> int | None:
    """Returns how often to validate, in steps, to draw a curve. Returns None if there is time only for its two ends.

    Validating a sample costs about a third of training on it. The points may add a tenth to the run's time, or a
    quarter if a curve would otherwise have too few to show its shape.
    """
    points = min(MOST_CURVE_POINTS, 3 * trained_samples // (10 * validation_samples))
    if steps >= _LEAST_STEPS_OF_A_CURVE and 4 * _FEWEST_CURVE_POINTS * validation_samples <= 3 * trained_samples:
        points = max(points, _FEWEST_CURVE_POINTS)
    return math.ceil(steps / points) if points > 1 else None
