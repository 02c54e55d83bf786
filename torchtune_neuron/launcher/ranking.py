"""Chooses the validation metric that can fairly compare the runs of a sweep, if there is one."""

from collections.abc import Iterable
from dataclasses import fields
from typing import NamedTuple

from torchtune_neuron.config import Config, DistributedConfig
from torchtune_neuron.config.method import Method
from torchtune_neuron.training.curves import HIGHER_IS_BETTER

# Keys that change what val_loss measures, each with a metric that it does not affect.
_OTHER_MEASURE = {
    **dict.fromkeys(("dpo.beta", "dpo.sft_weight", "dpo.simpo_margin", "dpo.label_smoothing"), "val_accuracy"),
    **dict.fromkeys(("kto.beta", "kto.desirable_weight", "kto.undesirable_weight"), "val_accuracy"),
    "reward_model.center_weight": "val_accuracy",
}
_CHANGE_THE_REWARD = ("grpo.rewards", "grpo.reward_weights", "grpo.environment")
_CHANGE_THE_REFERENCE = ("model", "model_revision", "checkpointer", "lora.init_from")


class Measure(NamedTuple):
    name: str | None  # None if no metric can compare the runs
    reason: str = ""  # why the usual metric is not used

    def best(self, values: Iterable[float]) -> float:
        return max(values) if self.name in HIGHER_IS_BETTER else min(values)


def measure_for(axes: Iterable[str], configs: list[Config], *, has_one_validation: bool) -> Measure:
    """Returns the metric to rank the runs by. `axes` are the keys that differ between the configs."""
    if not has_one_validation:
        return Measure(None, "the runs are validated on different rows or tokens")
    method = configs[0].training_method()
    if len({config.packing == "concat" for config in configs}) > 1:
        return Measure(None, "only some runs use packing=concat, where a sample attends to the samples before it")
    if len({config.training_method().rows for config in configs} & {"chats", "questions"}) > 1:
        return Measure(None, "only some runs are validated on their own samples")
    usual = "val_reward" if method.row_kind.for_rewards else "val_loss"
    needs = {key: name for key in axes if (name := _measure_despite(key, method, usual)) != usual}
    if not needs:
        return Measure(usual)
    names = set(needs.values())
    reason = f"the meaning of {usual} changes with {', '.join(needs)}"
    return Measure(names.pop() if len(names) == 1 else None, reason)


def _measure_despite(key: str, method: Method, usual: str) -> str | None:
    section = key.partition(".")[0]
    if section in {field.name for field in fields(DistributedConfig)}:
        has_own_reference = method.reference_forwards and not (method.reference or method.generation)
        return None if has_own_reference and _is_under(key, _CHANGE_THE_REFERENCE) else usual
    if section == "grpo":
        return None if key == "grpo" or _is_under(key, _CHANGE_THE_REWARD) else usual
    if section == "distill":
        return None if method.generation else "val_token_loss"
    return _OTHER_MEASURE.get(key)


def _is_under(key: str, names: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)
