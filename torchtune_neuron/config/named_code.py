"""Finds a function or class that a config names as FILE.py:NAME or MODULE:NAME, or that was passed to `finetune`."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable
from functools import cache, reduce
from pathlib import Path
from typing import Any

from torchtune_neuron.config.component import check_file, check_later_import, checked, import_announced
from torchtune_neuron.utils.errors import UserError, suggest

_given: dict[tuple[str, str], Callable[..., Any]] = {}  # by key and name; these objects may not be importable


def find_code(name: str, key: str) -> Callable[..., Any]:
    """Returns what `name` stands for, if it fits the config key."""
    if is_given(name, key):
        return _given[key, name]
    try:
        return _imported(name, key)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{key}: cannot use '{name}': {described(error)}") from None


def check_code_name(name: str, key: str) -> None:
    """Checks a name without importing anything from outside torch and this package."""
    place = name.rpartition(":")[0]
    if place.endswith(".py"):
        check_file(Path(place).expanduser(), name, key)
    elif place:
        check_later_import(name, key)


def is_given(name: str, key: str) -> bool:
    return (key, name) in _given


def names_of(entries: list[Any], key: str) -> list[Any]:
    """Returns config names for the entries of a key. Each function or class is registered under a unique name."""
    names, objects = [], 0
    for entry in entries:
        name = entry
        if callable(entry):
            name = re.sub("[<>]", "", f"{getattr(entry, '__module__', '')}:{getattr(entry, '__qualname__', 'reward')}")
            is_nameless = "lambda" in name or "locals" in name or not hasattr(entry, "__qualname__")
            if is_nameless or name in names or name in [other for other in entries if isinstance(other, str)]:
                name += f"_{objects}"
            _given[key, name], objects = entry, objects + 1
        names.append(name)
    return names


def require_importable(names: list[str], key: str) -> None:
    """Refuses an object passed to `finetune` if another process could not import that same object by its name."""
    for name in (name for name in names if is_given(name, key)):
        module, _, path = name.partition(":")
        found = reduce(lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module))
        if module == "__main__" or found != _given[key, name]:
            raise UserError(
                f"{key}: this run starts other processes, and they cannot import {name}. Define it at the top level "
                "of a file, and name it as FILE.py:NAME."
            )


def described(error: BaseException) -> str:
    """Returns an error of a user's code, with the line that raised it."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"


def _imported(name: str, key: str) -> Any:
    file, _, attribute = name.rpartition(":")
    if not file:
        raise UserError(f"{key}: cannot use '{name}'. Write it as FILE.py:NAME or MODULE:NAME.")
    if not file.endswith(".py"):
        return import_announced(name, key)
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UserError(f"{key}: there is no file {file} (looked for {path}).")
    check_file(path, name, key)
    module = _module_at(path, path.stat().st_mtime_ns)
    if not hasattr(module, attribute):
        names = [own for own, value in vars(module).items() if callable(value)]
        kind = "class" if key == "grpo.environment" else "function"
        raise UserError(f"{key}: {file} has no {kind} '{attribute}'. {suggest(attribute, names)}")
    return checked(getattr(module, attribute), name, key)


@cache
def _module_at(path: Path, modified: int) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"named_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import the files beside it, as a script can
    spec.loader.exec_module(module)
    return module
