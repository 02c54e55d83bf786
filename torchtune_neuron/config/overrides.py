"""Applies the command line's `key=value` and `~key` overrides."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchtune_neuron.config.component import COMPONENT_KEY
from torchtune_neuron.config.typed import field_types, options
from torchtune_neuron.utils.errors import UserError

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def apply_overrides(values: dict[str, Any], overrides: Sequence[str], schema: type) -> None:
    """Applies a command line's overrides in order.

    A bare value is a single value given for a whole section, as in `dataset=a.jsonl` or `lora=true`. It replaces the
    file's section, but keeps any keys of that section that the command line has already set.
    """
    in_effect: list[str] = []
    for override in overrides:
        apply_override(values, override, schema)
        key = override.removeprefix("~").partition("=")[0]
        inner = [earlier for earlier in in_effect if earlier.startswith(f"{key}.")]
        in_effect = [earlier for earlier in in_effect if not earlier.startswith((f"{key}.", f"{key}="))]
        if override.startswith("~"):
            continue
        node, slot, expected = _reach(values, key.split("."), schema)
        had_component = any(earlier.startswith(f"{key}.{COMPONENT_KEY}=") for earlier in inner)
        if inner and _is_bare(node[slot]) and not had_component:
            sections = [child for child in _child_types(expected, str(slot)) if field_types(child)]
            replaced = {getattr(section, "shorthand", None) for section in sections}
            for earlier in inner:
                if sections and re.split("[.=]", earlier.removeprefix(f"{key}."))[0] not in replaced:
                    apply_override(values, earlier, schema)
                    in_effect.append(earlier)
        in_effect.append(override)


def set_values(values: dict[str, Any], given: Mapping[str, Any], schema: type) -> None:
    """Sets Python values by dotted keys. A section's bare value is set first, so that it erases no other key given."""

    def goes_first(key: str) -> bool:
        return _is_bare(given[key]) and any(other.startswith(f"{key}.") for other in given)

    for key in sorted(given, key=lambda key: not goes_first(key)):
        set_value(values, key.split("."), given[key], schema)


def _is_bare(value: Any) -> bool:
    return isinstance(value, str) or value is True


def apply_override(values: dict[str, Any], override: str, schema: type | None) -> None:
    """Applies one override to `values`. The schema is used only to recognize text keys and to expand a bare value."""
    key, equals, text = override.removeprefix("~").partition("=")
    deleting = override.startswith("~")
    if not key or key.startswith("-") or not (equals or deleting):
        raise UserError(f"Cannot read '{override}'. An override is key=value, such as optimizer.lr=1e-5.")
    *parents, last = key.split(".")
    node, slot, expected = _reach(values, [*parents, last], schema)
    if deleting:
        if isinstance(node, dict) and slot not in node:
            raise UserError(f"Cannot delete '{key}': the config does not set it.")
        del node[slot]
    elif last == "optimizer" and not parents and re.fullmatch(r"\w+(\.\w+)+", text):
        node[slot] = {**(node[slot] if isinstance(node.get(slot), dict) else {}), COMPONENT_KEY: text}
    elif parents[-1:] == ["format"] and parents[0].startswith("dataset"):  # reads \n: a newline is hard to type
        node[slot] = _parse_value(key, re.sub(r"\\([nt\\])", lambda found: _ESCAPES[found[1]], text), [str])
    else:
        node[slot] = _parse_value(key, text, _child_types(expected, last))


def set_value(values: dict[str, Any], path: list[str], value: Any, schema: type | None) -> None:
    """Sets a value that needs no parsing. A dict is merged into its section key by key, so other keys are kept."""
    if isinstance(value, dict) and value and COMPONENT_KEY not in value:
        for name, item in value.items():
            set_value(values, [*path, str(name)], item, schema)
    else:
        node, slot, _ = _reach(values, path, schema)
        node[slot] = value


def _reach(values: dict[str, Any], path: list[str], schema: type | None) -> tuple[Any, Any, list[Any]]:
    """Returns the container of a path's last name (created if needed), the key or index in it, and its types."""
    node: Any = values
    key, expected = ".".join(path), [schema]
    for name in path[:-1]:
        slot, expected = _slot(node, name, key), _child_types(expected, name)
        child = node[slot] if isinstance(node, list) else node.get(slot)
        if not isinstance(child, dict | list):
            # In `dataset=a.jsonl dataset.split=train`, the bare value first expands to {source: a.jsonl}.
            shorthands = [kind.shorthand for kind in expected if hasattr(kind, "shorthand")]  # type: ignore[union-attr]
            node[slot] = {shorthands[0]: child} if shorthands and isinstance(child, str) else {}
        node = node[slot]
    return node, _slot(node, path[-1], key), expected


def _slot(node: Any, name: str, key: str) -> Any:
    if isinstance(node, dict):
        return name
    if name.isdecimal() and int(name) < len(node):
        return int(name)
    raise UserError(f"'{key}' refers to a list of {len(node)}. Put an entry's index, from 0, before '{name}'.")


def _child_types(expected: list[Any], name: str) -> list[Any]:
    containers = (list, dict) if name.isdecimal() else (dict,)
    children = [
        get_args(kind)[-1] if get_origin(kind) in containers else field_types(kind).get(name) for kind in expected
    ]
    return [choice for child in children if child for choice in options(child)]


def _parse_value(key: str, text: str, expected: list[Any]) -> Any:
    if text in ("null", "None"):
        return None
    if str in expected and set(expected) <= {str, type(None)}:
        # A text key keeps `007`, `no` and `Answer: yes` as typed, where YAML would make a number, a bool or a map.
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" and text[0] not in text[1:-1]
        return text[1:-1] if quoted else text
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError):
        if text.startswith(("[", "{")):
            raise UserError(f"The value of {key} is not valid YAML: {text[:200]}") from None
        return text  # such as the glob *.jsonl
