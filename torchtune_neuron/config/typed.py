"""Converts plain YAML values to typed dataclasses and back, and refuses values that do not fit their type."""

import copy
import dataclasses
import math
import types
import typing
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from torchtune_neuron.config.component import COMPONENT_KEY, Component
from torchtune_neuron.utils.errors import UserError, suggest

Section = TypeVar("Section")
_MOST_UNKNOWN = 60  # keys named in one error; a config from another tool has dozens


@dataclasses.dataclass(frozen=True)
class Range:
    words: str
    low: float
    high: float = math.inf


_TINY = 1e-300
Count = Annotated[int, Range("a whole number of at least 1", 1, 2**53)]
Natural = Annotated[int, Range("a whole number of at least 0", 0, 2**63 - 1)]
Positive = Annotated[float, Range("a number above 0", _TINY)]
NonNegative = Annotated[float, Range("a number of at least 0", 0)]
Share = Annotated[float, Range("a number from 0 to 1", 0, 1)]
BelowOne = Annotated[float, Range("a number of at least 0 and below 1", 0, 1 - 1e-12)]
Fraction = Annotated[float, Range("a fraction between 0 and 1", _TINY, 1 - 1e-12)]

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


def structure(value: Any, expected: Any, key: str = "") -> Any:
    """Converts `value` to the type `expected`. A section with a `shorthand` also accepts a bare value for that key."""
    choices = options(expected)
    if value is False and type(None) in choices and any(_is_section(choice) for choice in choices):
        return None
    for choice in choices:
        if _fits(value, choice):
            return _convert(value, choice, key)
    words = [word for choice in choices for word in _literals(choice) if isinstance(word, str)]
    hint = suggest(value, words) if isinstance(value, str) and words else ""
    message = f"{key} must be {' or '.join(map(_describe, choices))}, not {value!r}."
    if str in choices and isinstance(value, dict) and list(value.values()) == [None]:
        raise UserError(f"{message} YAML reads text that starts with a brace as a map, so put it in quotes.")
    raise UserError(f"{message} {hint}" if hint.startswith("Did") else message)


def unstructure(value: Any) -> Any:
    if isinstance(value, Component):
        return {COMPONENT_KEY: value.path, **copy.deepcopy(value.arguments)}
    if dataclasses.is_dataclass(value):
        return {name: unstructure(getattr(value, name)) for name in field_types(type(value))}
    if isinstance(value, list | tuple):
        return [unstructure(item) for item in value]
    return copy.deepcopy(value) if isinstance(value, dict) else value


def options(expected: Any) -> tuple[Any, ...]:
    return get_args(expected) if get_origin(expected) in (Union, types.UnionType) else (expected,)


def field_types(section: Any) -> dict[str, Any]:
    """Returns a section's keys with their types, or an empty dict for anything that is not a section."""
    if not _is_section(section):
        return {}
    hints = typing.get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section) if field.init}


def choices_of(expected: Any) -> list[str]:
    """Returns every value of a type as a user writes it, or nothing if the type also takes free text or numbers."""
    found: list[str] = []
    for option in options(expected):
        if option is bool:
            found += ["true", "false"]
        elif get_origin(option) is Literal:
            found += map(str, get_args(option))
        elif option is not type(None):
            return []
    return found


def _is_section(expected: Any) -> bool:
    return dataclasses.is_dataclass(expected) and expected is not Component


def _is_shorthand(value: Any, section: Any) -> bool:
    return hasattr(section, "shorthand") and (not isinstance(value, dict) or COMPONENT_KEY in value)


def _literals(expected: Any) -> tuple[Any, ...]:
    if hasattr(expected, "shorthand"):
        return _literals(field_types(expected)[expected.shorthand])
    return get_args(expected) if get_origin(expected) is Literal else ()


def _fits(value: Any, expected: Any) -> bool:
    origin, arguments = get_origin(expected), get_args(expected)
    if expected is Any:
        return True
    if origin is Annotated:
        return _fits(value, arguments[0]) and arguments[1].low <= value <= arguments[1].high
    if origin is Literal:
        return any(value == word and type(value) is type(word) for word in arguments)
    if origin is tuple:
        return isinstance(value, list) and len(value) == len(arguments)
    if expected is Component:
        return isinstance(value, dict) and isinstance(value.get(COMPONENT_KEY), str)
    if _is_section(expected):
        if _is_shorthand(value, expected):
            return any(_fits(value, choice) for choice in options(field_types(expected)[expected.shorthand]))
        return isinstance(value, dict) or value is True
    if expected is float:
        return type(value) in (int, float) and abs(value) < 1e300
    return type(value) is (origin or expected)


def _convert(value: Any, expected: Any, key: str) -> Any:
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is Annotated:
        return _convert(value, arguments[0], key)
    if origin is list:
        return [structure(item, arguments[0], f"{key}.{index}") for index, item in enumerate(value)]
    if origin is tuple:
        return tuple(structure(item, arguments[index], f"{key}.{index}") for index, item in enumerate(value))
    if origin is dict:
        return {
            structure(name, arguments[0], f"A key of {key}"): structure(item, arguments[1], f"{key}.{name}")
            for name, item in value.items()
        }
    if expected is Component:
        component = Component(value[COMPONENT_KEY], {k: v for k, v in value.items() if k != COMPONENT_KEY})
        component.check(key)
        return component
    if _is_section(expected):
        if value is True or _is_shorthand(value, expected):
            value = {} if value is True else {expected.shorthand: value}
        return _section(value, expected, f"{key}." if key else "")
    return float(value) if expected is float else value


def _section(values: dict[str, Any], section: Any, prefix: str) -> Any:
    known = field_types(section)
    if unknown := [name for name in values if name not in known]:
        lines = [f"Unknown key '{prefix}{name}'. {_remedy(str(name), section)}" for name in unknown[:_MOST_UNKNOWN]]
        if more := unknown[_MOST_UNKNOWN:]:
            lines.append(f"{len(more):,} more keys are unknown.")
        raise UserError("\n".join(lines))
    for field in dataclasses.fields(section):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            key = prefix + field.name
            raise UserError(f"'{key}' is not set. Give it in the config file, or as {key}=... on the command line.")
    return section(**{name: structure(value, known[name], prefix + name) for name, value in values.items()})


def _remedy(name: str, section: Any) -> str:
    if remedy := getattr(section, "elsewhere", {}).get(name):
        return remedy
    for outer, expected in field_types(section).items():
        if any(name in field_types(choice) for choice in options(expected)):
            return f"Did you mean '{outer}.{name}'?"
    return suggest(name, field_types(section))


def _describe(expected: Any) -> str:
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is Annotated:
        return arguments[1].words
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin is tuple:
        return f"a list of {len(arguments)}"
    if expected is Component:
        return f"a map with {COMPONENT_KEY}"
    if hasattr(expected, "shorthand"):
        return f"{_describe(options(field_types(expected)[expected.shorthand])[0])} or a map"
    return "a list" if (origin or expected) is list else _WORDS.get(expected, "a map")


def without_defaults(values: dict[str, Any], section: Any) -> dict[str, Any]:
    """Drops the keys that are at their default. Nested sections stay, since their presence can turn a feature on."""
    defaults = {field.name: field.default for field in dataclasses.fields(section)}
    return {key: value for key, value in values.items() if value != defaults.get(key, dataclasses.MISSING)}


def set_key(section: Any, key: str, value: Any) -> None:
    """Sets a dotted key of a typed config. A number in the key is an index into a list."""
    *parents, last = key.split(".")
    for name in parents:
        section = section[int(name)] if name.isdigit() else getattr(section, name)
    setattr(section, last, value)


def with_values(section: Section, values: dict[str, Any]) -> Section:
    """Returns a copy of a typed config, with these values set at their dotted keys."""
    section = copy.deepcopy(section)
    for key, value in values.items():
        set_key(section, key, value)
    return section


def require_used(section: Any, name: str, choice: str, users: dict[str, tuple[str, ...]]) -> None:
    """Refuses a key of the section `name` that has no effect with the value of its key `choice`.

    `users` lists the choices that read each key. A default is always accepted, since resolved.yaml has every key.
    """
    chosen = getattr(section, choice)
    for key, choices in users.items():
        if chosen not in choices and getattr(section, key) != getattr(type(section), key):
            raise UserError(
                f"{name}.{choice}={chosen} does not use {name}.{key}. "
                f"Remove it, or set {name}.{choice} to {' or '.join(choices)}."
            )
