"""What the code that a config names must be, for each key that takes some. It is judged before it is called."""

import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchtune_neuron.config.origins import Origin, unwrapped

USERS_DATASET = "torchtune_neuron.config.torchtune.datasets.users_dataset"
_DECODER = "torchtune_neuron.modules.decoder.TransformerDecoder"
_MODULE = "torch.nn.modules.module.Module"
_OPTIMIZER = "torch.optim.optimizer.Optimizer"


@dataclass(frozen=True)
class Role:
    wanted: str  # completes "It must be ..."
    fits: Callable[[Any, Origin], bool]
    homes: tuple[str, ...] = ()  # the only parts of torch and of this package that may serve

    def is_home(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{home}.") for home in self.homes)


def role_of(key: str) -> Role:
    """By a dotted key, such as `dataset.0.source`."""
    for pattern, role in _ROLES.items():
        if re.fullmatch(pattern, key):
            return role
    return _RECIPES_OWN


def _product(code: Any) -> Any:
    """The class that calling it gives: itself, or a function's return annotation. None if that is not known."""
    if isinstance(code := unwrapped(code), type):
        return code
    written = getattr(code, "__annotations__", {})
    if "return" not in written:
        return None

    def only_return() -> None: ...  # since a parameter's annotation may be for type checkers alone

    only_return.__annotations__ = {"return": written["return"]}
    try:
        found = typing.get_type_hints(only_return, getattr(code, "__globals__", {}))["return"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return None
    found = typing.get_origin(found) or found
    return found if isinstance(found, type) and found is not Any and found.__name__ != "UnionType" else None


def _derives(kind: Any, *bases: str) -> bool:
    """The bases go by name, since a config is checked without importing the model's code."""
    return isinstance(kind, type) and any(f"{each.__module__}.{each.__qualname__}" in bases for each in kind.__mro__)


def _parameters(code: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(code).parameters.values())
    except (TypeError, ValueError):
        return []


def _builds_model(code: Any, origin: Origin) -> bool:
    product = _product(code)
    if origin is Origin.USER and not isinstance(code, type):
        return product is None or _derives(product, _MODULE)
    return _derives(product, _DECODER)


def _builds_optimizer(code: Any, origin: Origin) -> bool:
    return _derives(_product(code), _OPTIMIZER)


def _builds_logger(code: Any, origin: Origin) -> bool:
    return all(callable(getattr(_product(code), name, None)) for name in ("log_dict", "close"))


def _is_checkpointer(code: Any, origin: Origin) -> bool:
    return origin is Origin.BUILT_IN and isinstance(code, type) and hasattr(code, "load_checkpoint")


def _builds_rows(code: Any, origin: Origin) -> bool:
    product, first = _product(code), next(iter(_parameters(code)), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    if product and not (hasattr(product, "__iter__") or hasattr(product, "__getitem__")):
        return False
    return origin is Origin.USER or first.name in ("tokenizer", "model_transform")  # the second is torchtune's word


def _is_module(code: Any, origin: Origin) -> bool:
    return _derives(code, _MODULE)


def _is_reward(code: Any, origin: Origin) -> bool:
    return origin is Origin.USER or any(each.name in ("completions", "completion_ids") for each in _parameters(code))


def _suits_a_recipe(code: Any, origin: Origin) -> bool:
    """Only the recipe knows what its key is for, so this keeps out what is no part of a model or its training."""
    if origin is Origin.USER or (origin is Origin.INSTALLED and isinstance(code, type)):
        return True
    is_functional = origin is Origin.BUILT_IN and code.__module__ in ("torch.nn.functional", "torch._C._nn")
    return is_functional or _derives(_product(code), _MODULE, _OPTIMIZER, "torch.optim.lr_scheduler.LRScheduler")


_ROLES = {
    "model": Role(
        "a function that returns a TransformerDecoder, such as torchtune_neuron.models.gemma.gemma_2b. In an "
        "installed package, its return annotation must say so",
        _builds_model,
        ("torchtune_neuron.models",),
    ),
    "optimizer": Role(
        "a subclass of torch.optim.Optimizer, or a function that is annotated to return one",
        _builds_optimizer,
        ("torch.optim",),
    ),
    "checkpointer": Role(
        "torchtune_neuron.training.FullModelHFCheckpointer. checkpointer=FOLDER needs no component",
        _is_checkpointer,
        ("torchtune_neuron.training.FullModelHFCheckpointer", "torchtune_neuron.checkpoint.hf_checkpointer"),
    ),
    r"metric_logger(\.\d+)?": Role(
        "a class with the methods log_dict and close, or a function that is annotated to return one", _builds_logger
    ),
    r"(.*\.source|dataset(_val)?(\.\d+)?)(\.builder)?": Role(
        "your own function or class, which takes the tokenizer first and returns rows. In an installed package, "
        "that parameter must be named tokenizer",
        _builds_rows,
        (USERS_DATASET,),
    ),
    "modules": Role("a subclass of the module that it replaces", _is_module, ("torchtune_neuron.modules", "torch.nn")),
    "grpo.rewards": Role(
        "your own function, or an installed package's that has the parameter completions",
        _is_reward,
        ("torchtune_neuron.training.rl.built_in_rewards",),
    ),
}
_RECIPES_OWN = Role(
    "your own code, an installed package's class, a model builder, or a part of torch.nn or torch.optim",
    _suits_a_recipe,
    ("torch.nn", "torch._C._nn", "torch.optim", "torchtune_neuron.models", "torchtune_neuron.modules"),
)
