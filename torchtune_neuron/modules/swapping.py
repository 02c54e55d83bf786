"""Finds modules by a pattern of their names, and gives them another class."""

from fnmatch import fnmatchcase

from torch import nn

from torchtune_neuron.config.component import import_announced
from torchtune_neuron.utils.errors import UserError


def matching_modules(model: nn.Module, pattern: str, key: str) -> list[tuple[str, nn.Module]]:
    """Finds modules by a pattern.

    In `layers.*.mlp`, the star stands for one part of a name. `key` is the config key to blame.
    """
    wanted = pattern.split(".")
    found = [
        (name, module)
        for name, module in model.named_modules()
        if name and len(parts := name.split(".")) == len(wanted) and all(map(fnmatchcase, parts, wanted))
    ]
    if not found:
        raise UserError(f"{key}: '{pattern}' matches no module. Names look like layers.*.mlp or layers.0.attention.")
    return found


def swap_classes(model: nn.Module, classes: dict[str, str]) -> None:
    """Gives modules other classes.

    A module keeps its parameters and gets a subclass's methods, and then its `after_swap()` is called, if any.
    """
    for pattern, path in classes.items():
        subclass = import_announced(path, "modules")
        for name, module in matching_modules(model, pattern, "modules"):
            if not (isinstance(subclass, type) and issubclass(subclass, type(module))):
                raise UserError(f"modules: {path} must be a subclass of {type(module).__name__}, to replace {name}.")
            module.__class__ = subclass
            if hasattr(module, "after_swap"):
                module.after_swap()  # type: ignore[operator]
