"""For each config key that names code, what that code must be. The check runs before the code is called."""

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
    homes: tuple[str, ...] = ()  # the only modules of torch and of this package that the code may come from

    def is_home(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{home}.") for home in self.homes)


def role_of(key: str) -> Role:
    """Returns the role of a dotted key, such as `dataset.0.source`."""
    for pattern, role in _ROLES.items():
        if re.fullmatch(pattern, key):
            return role
    return _RECIPES_OWN


def _result_type(code: Any) -> Any:
    """Returns the type that calling `code` produces: a class itself, or a function's return annotation, or None."""
    if isinstance(code := unwrapped(code), type):
        return code
    written = getattr(code, "__annotations__", {})
    if "return" not in written:
        return None

    # Only the return annotation is evaluated, since a parameter's may use names imported only for type checkers.
    def only_return() -> None: ...

    only_return.__annotations__ = {"return": written["return"]}
    try:
        found = typing.get_type_hints(only_return, getattr(code, "__globals__", {}))["return"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return None
    found = typing.get_origin(found) or found
    return found if isinstance(found, type) and found is not Any and found.__name__ != "UnionType" else None


def _derives(kind: Any, *bases: str) -> bool:
    """Compares base classes by name, so that checking a config does not import the model's code."""
    return isinstance(kind, type) and any(f"{base.__module__}.{base.__qualname__}" in bases for base in kind.__mro__)


def _parameters(code: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(code).parameters.values())
    except (TypeError, ValueError):
        return []


def _builds_model(code: Any, origin: Origin) -> bool:
    result = _result_type(code)
    if origin is Origin.USER and not isinstance(code, type):
        return result is None or _derives(result, _MODULE)
    return _derives(result, _DECODER)


def _builds_optimizer(code: Any, origin: Origin) -> bool:
    return _derives(_result_type(code), _OPTIMIZER)


def _builds_logger(code: Any, origin: Origin) -> bool:
    return all(callable(getattr(_result_type(code), name, None)) for name in ("log_dict", "close"))


def _is_checkpointer(code: Any, origin: Origin) -> bool:
    return origin is Origin.BUILT_IN and isinstance(code, type) and hasattr(code, "load_checkpoint")


def _builds_rows(code: Any, origin: Origin) -> bool:
    result, first = _result_type(code), next(iter(_parameters(code)), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    if result and not (hasattr(result, "__iter__") or hasattr(result, "__getitem__")):
        return False
    return origin is Origin.USER or first.name in ("tokenizer", "model_transform")  # the second is torchtune's word


def _is_module(code: Any, origin: Origin) -> bool:
    return _derives(code, _MODULE)


def _is_reward(code: Any, origin: Origin) -> bool:
    if origin is Origin.USER:
        return True
    return any(parameter.name in ("completions", "completion_ids") for parameter in _parameters(code))


def _is_tool(code: Any, origin: Origin) -> bool:
    return origin is Origin.USER  # a model chooses its arguments, so a config may not offer it a library's function


def _makes_environment(code: Any, origin: Origin) -> bool:
    return origin is Origin.USER or callable(getattr(_result_type(code), "reset", None))


def _suits_a_recipe(code: Any, origin: Origin) -> bool:
    """For a recipe's own key, whose purpose is unknown here: refuses library code unrelated to models or training."""
    if origin is Origin.USER or (origin is Origin.INSTALLED and isinstance(code, type)):
        return True
    is_functional = origin is Origin.BUILT_IN and code.__module__ in ("torch.nn.functional", "torch._C._nn")
    return is_functional or _derives(_result_type(code), _MODULE, _OPTIMIZER, "torch.optim.lr_scheduler.LRScheduler")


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
    "grpo.tools": Role("your own function. To offer an installed package's, write one that calls it", _is_tool),
    "grpo.environment": Role(
        "your own class or function, or an installed package's class that has the method reset", _makes_environment
    ),
}
_RECIPES_OWN = Role(
    "your own code, an installed package's class, a model builder, or a part of torch.nn or torch.optim",
    _suits_a_recipe,
    ("torch.nn", "torch._C._nn", "torch.optim", "torchtune_neuron.models", "torchtune_neuron.modules"),
)
