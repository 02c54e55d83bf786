"""A private record of the code that this user's GRPO runs ran on this machine.

A run's folder may have been downloaded, so the code that it names is never run on its word alone. Training therefore
notes that code in the user's cache. `tune eval` takes it from there, and only while it is unchanged.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchtune_neuron.config.named_code import find_code, is_given
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.training.rl.rewards import BUILT_IN
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import cache_dir, make_private, read_json, write_json

CODE_KEYS = ("rewards", "tools", "environment")
_FORMAT = 1


def record_code(run: Path, grpo: Mapping[str, Any]) -> None:
    """Notes where the code that a `grpo` section names lies, and what it contains."""
    with suppress(OSError):  # without the record, `tune eval` asks for the names
        code: dict[str, dict[str, Any]] = {key: {} for key in CODE_KEYS}
        for key in CODE_KEYS:
            for name in _names(grpo[key]):
                located = _located(name, key)
                code[key][name] = {"name": located, "fingerprint": _fingerprint(located, key)}
        make_private((file := _record_file(run)).parent)
        write_json(file, {"format_version": _FORMAT, "code": code})


def own_code(run: Path, key: str, named: Any) -> Any:
    """Returns a run's value of one of `CODE_KEYS`, so that it works from any folder. None if it is not safe to use."""
    recorded = _recorded(run).get(key, {})

    def trusted(name: Any) -> str | None:
        if not isinstance(name, str):
            return None
        if key == "rewards" and _is_built_in(name):
            return name
        entry = recorded.get(name)
        is_unchanged = entry and entry["fingerprint"] and entry["fingerprint"] == _fingerprint(entry["name"], key)
        return entry["name"] if is_unchanged else None

    return _each(trusted, named) if all(map(trusted, _names(named))) else None


def _is_built_in(reward: str) -> bool:
    return reward in BUILT_IN or reward.startswith("regex:")


def _names(named: Any) -> list[Any]:
    return list(named.values()) if isinstance(named, dict) else as_list(named)


def _each(change: Callable[[Any], Any], named: Any) -> Any:
    if isinstance(named, dict):
        return {choice: change(name) for choice, name in named.items()}
    return list(map(change, named)) if isinstance(named, list) else change(named)


def _record_file(run: Path) -> Path:
    return cache_dir() / "runs" / f"{hashlib.sha256(bytes(run.resolve())).hexdigest()[:32]}.json"


def _recorded(run: Path) -> dict[str, Any]:
    """Reads a run's record, unless someone else could have written it, as in a cache on a shared volume."""
    file = _record_file(run)
    with suppress(OSError, UserError):
        folder = file.parent.stat()
        if folder.st_uid == file.stat().st_uid == os.getuid() and not folder.st_mode & 0o022:
            record = read_json(file)
            return dict(record.get("code", {})) if record.get("format_version") == _FORMAT else {}
    return {}


def _located(name: str, key: str) -> str:
    """Returns a name with its path made absolute."""
    if is_given(name, f"grpo.{key}") or _is_built_in(name):
        return name
    if name.startswith("model:"):
        folder = Path(name.removeprefix("model:")).expanduser()
        return f"model:{folder.resolve()}" if folder.is_dir() else name
    place, _, attribute = name.rpartition(":")
    return f"{Path(place).expanduser().resolve()}:{attribute}" if place.endswith(".py") else name


def _fingerprint(name: str, key: str) -> str | None:
    """Identifies what a located name stands for now, without importing it. Returns None if there is no such thing."""
    if is_given(name, f"grpo.{key}"):  # an object that was passed to `finetune` lasts as long as its process
        return f"{os.getpid()} {id(find_code(name, f'grpo.{key}'))}"
    if _is_built_in(name) or name.startswith("model:"):
        return name
    place = name.rpartition(":")[0]
    with suppress(OSError, ImportError, ValueError):
        file = Path(place) if place.endswith(".py") else _module_file(place)
        return f"{file} {hashlib.sha256(file.read_bytes()).hexdigest()}"
    return None


def _module_file(module: str) -> Path:
    package, *inner = module.split(".")
    if not (spec := find_spec(package)):  # for a dotted name, `find_spec` would import the packages above it
        raise ImportError(package)
    if not inner:
        return Path(spec.origin or "")
    for folder in spec.submodule_search_locations or ():
        for file in (Path(folder, *inner, "__init__.py"), Path(folder, *inner).with_suffix(".py")):
            if file.is_file():
                return file
    raise ImportError(module)
