"""Classifies a module, class or function by where its file is: standard library, built in, installed or the user's."""

import functools
import inspect
import os
import sys
import sysconfig
from enum import Enum, auto
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Origin(Enum):
    STANDARD_LIBRARY = auto()
    BUILT_IN = auto()  # torch, or this package
    INSTALLED = auto()  # any other package
    USER = auto()


def origin_of_file(file: str | Path) -> Origin:
    path = Path(file).resolve()
    if any(path.is_relative_to(folder) for folder in _built_in_folders()):
        return Origin.BUILT_IN
    if not _PACKAGE_FOLDERS.isdisjoint(path.parts):
        return Origin.INSTALLED
    is_standard = any(
        path.is_relative_to(Path(sysconfig.get_path(name)).resolve()) for name in ("stdlib", "platstdlib")
    )
    return Origin.STANDARD_LIBRARY if is_standard else Origin.USER


def origin_of_package(name: str) -> Origin | None:
    """Returns the origin of a top-level package without importing it, or None if there is no such package."""
    if name in sys.modules:
        return origin_of(sys.modules[name])
    if name in sys.stdlib_module_names:  # a user's file with the same name may shadow it
        spec = None if name in sys.builtin_module_names else PathFinder.find_spec(name)
        is_hidden = spec and spec.origin and origin_of_file(spec.origin) is Origin.USER
        return Origin.USER if is_hidden else Origin.STANDARD_LIBRARY
    if not (spec := find_spec(name) or PathFinder.find_spec(name, [os.getcwd()])):
        return None
    if spec.origin in ("built-in", "frozen"):
        return Origin.STANDARD_LIBRARY
    return origin_of_file(spec.origin or next(iter(spec.submodule_search_locations or ()), "."))


def origin_of(code: Any) -> Origin:
    """Returns the origin of the module that defines `code`, whichever module it was imported through."""
    name = module_name(code)
    if name.partition(".")[0] == "torch":  # its compiled modules have no file
        return Origin.BUILT_IN
    module = code if isinstance(code, ModuleType) else sys.modules.get(name)
    attributes = vars(module) if module else {}
    if file := attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None):
        return origin_of_file(file)
    return Origin.STANDARD_LIBRARY if name.partition(".")[0] in sys.stdlib_module_names else Origin.USER


def module_name(code: Any) -> str:
    if isinstance(code, ModuleType):
        return code.__name__
    code = unwrapped(code)
    owner = getattr(code, "__objclass__", None) or type(getattr(code, "__self__", code))  # for a compiled method
    return str(getattr(code, "__module__", None) or owner.__module__)


def unwrapped(code: Any) -> Any:
    """Returns the function or class that a decorated function or a `functools.partial` finally calls."""
    while isinstance(code := code if isinstance(code, type) else inspect.unwrap(code), functools.partial):
        code = code.func
    return code


@functools.cache
def _built_in_folders() -> list[Path]:
    torch = find_spec("torch")
    folders = [Path(__file__).parents[1], *map(Path, (torch and torch.submodule_search_locations) or ())]
    return [folder.resolve() for folder in folders]
