"""Finds modules by name pattern, and replaces their classes."""

from fnmatch import fnmatchcase

from torch import nn

from torchtune_neuron.config.component import import_announced
from torchtune_neuron.utils.errors import UserError


def matching_modules(model: nn.Module, pattern: str, key: str) -> list[tuple[str, nn.Module]]:
    """Returns the modules whose names match a pattern, with their names.

    In `layers.*.mlp`, the star matches one dot-separated part of a name. `key` is the config key to cite in an error.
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
    """Changes the class of the modules that match each pattern to the subclass at the given import path.

    A module keeps its parameters and gets the subclass's methods. Its `after_swap()` is then called, if it has one.
    """
    for pattern, path in classes.items():
        subclass = import_announced(path, "modules")
        for name, module in matching_modules(model, pattern, "modules"):
            if not (isinstance(subclass, type) and issubclass(subclass, type(module))):
                raise UserError(f"modules: {path} must be a subclass of {type(module).__name__}, to replace {name}.")
            module.__class__ = subclass
            if hasattr(module, "after_swap"):
                module.after_swap()  # type: ignore[operator]
