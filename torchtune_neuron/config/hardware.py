"""Hardware profiles: files of config values that apply wherever the user has set none."""

import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from torchtune_neuron.config.loading import AnyConfig
from torchtune_neuron.config.schema import Config, as_list
from torchtune_neuron.config.typed import NonNegative, field_types, structure
from torchtune_neuron.config.yaml_files import read_yaml
from torchtune_neuron.utils.catalog import PROFILES
from torchtune_neuron.utils.errors import UserError, suggest

_MAX_DEPTH = 16
_PRODUCT_NAME = Path("/sys/devices/virtual/dmi/id/product_name")  # on EC2, the instance type


@dataclasses.dataclass(kw_only=True)
class _Rule:
    from_billions: NonNegative = 0.0  # the rule applies to models with at least this many billion parameters
    set: dict[str, Any]


@dataclasses.dataclass(kw_only=True)
class _Profile:
    extends: str | list[str] | None = None
    set: dict[str, Any] = dataclasses.field(default_factory=dict)
    rules: list[_Rule] = dataclasses.field(default_factory=list)


def with_profiles(config: AnyConfig, parameters: int = 0) -> AnyConfig:
    """Returns a copy with its profiles applied. Later ones override earlier ones, and the user's keys override all."""
    values: dict[str, Any] = {}
    for name in _profile_names(config):
        for rule in _rules(name):
            if parameters >= rule.from_billions * 1e9:
                values |= rule.set
    if config.hardware.profile == "auto":  # a container may have been given only some of the instance's devices
        values.pop("hardware.devices", None)
    config = copy.deepcopy(config)
    for key, value in values.items():
        _set_unless_given(config, key, value)
    config.__post_init__()
    return config


def _profile_names(config: Config) -> list[str]:
    if config.hardware.profile != "auto":
        return as_list(config.hardware.profile)
    instance = _PRODUCT_NAME.read_text().strip() if _PRODUCT_NAME.is_file() else ""
    return [instance] if instance in PROFILES.built_in() and config.device != "cpu" else []


def _rules(name: str, depth: int = 0) -> Iterator[_Rule]:
    if depth > _MAX_DEPTH:
        raise UserError(f"The hardware profile {name} extends itself.")
    path = PROFILES.find(name)
    try:
        profile = structure(read_yaml(path), _Profile)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    for parent in as_list(profile.extends):
        beside = path.parent / parent
        yield from _rules(str(beside) if beside.is_file() else parent, depth + 1)
    yield _Rule(set=profile.set)
    yield from profile.rules


def _set_unless_given(config: Config, key: str, value: Any) -> None:
    section: Any = config
    asked: Any = config.asked
    path = key.split(".")
    while True:
        name = path.pop(0)
        known = field_types(type(section))
        if name not in known:
            # One profile serves every recipe and optimizer, so it may set a key that this config lacks.
            if not known or name in getattr(section, "elsewhere", {}):
                return
            raise UserError(f"A hardware profile sets the unknown key '{key}'. {suggest(name, known)}")
        current = getattr(section, name)
        if isinstance(current, dict):
            given = structure({".".join(path): value} if path else value, known[name], key)
            setattr(section, name, given | current)
            return
        if not path:
            break
        section, asked = current, asked.get(name) if isinstance(asked, dict) else None
    field = next(field for field in dataclasses.fields(section) if field.name == name)
    default = field.default_factory() if callable(field.default_factory) else field.default
    # A config built in Python has no record of the keys given, so a value other than the default counts as given too.
    is_fixed = get_args(known[name]) == (default,)  # the type allows only one value, like the XLA recipe's device
    if current == default and not (isinstance(asked, dict) and name in asked) and not is_fixed:
        setattr(section, name, structure(value, known[name], key))
