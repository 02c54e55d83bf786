"""Describes a Python function as a tool, from its type hints and its Google-style docstring.

The result equals that of transformers' `get_json_schema`, down to the order of keys, since templates print it.
"""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

Schema = dict[str, Any]

_SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", NoneType: "null"}
_TYPES = _SCALARS | {list: "array", tuple: "array", dict: "object"}
_ARGUMENT = re.compile(r"(?P<indent>[ \t]*)(?P<name>\w+)(?:[ \t]*\([^()]*\))?:(?P<text>.*)")
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.IGNORECASE)


class NotDescribable(Exception):
    """The function lacks something that a schema needs. The message says what."""


def schema_of(function: Callable[..., Any]) -> Schema:
    """Returns `{"type": "function", "function": {...}}`. A method may be bound or not."""
    if not (docstring := inspect.getdoc(function)):
        raise NotDescribable("it has no docstring")
    try:
        hints = get_type_hints(function)
    except (NameError, TypeError) as error:
        raise NotDescribable(f"its type hints cannot be read ({error})") from None
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[0].name in ("self", "cls") and parameters[0].name not in hints:
        del parameters[0]

    texts = _argument_texts(_section(docstring, "Args", ("Returns", "Raises")) or "")
    properties = {}
    for name in (parameter.name for parameter in parameters):
        if name not in hints:
            raise NotDescribable(f"its argument '{name}' has no type hint")
        if name not in texts:
            raise NotDescribable(f"its docstring does not describe '{name}' under 'Args:'")
        properties[name] = _of_type(hints[name]) | _described(texts[name])
    arguments: Schema = {"type": "object", "properties": properties}
    if required := [parameter.name for parameter in parameters if parameter.default is parameter.empty]:
        arguments["required"] = required

    summary = re.split("Args:|Returns:|Raises:", docstring)[0].strip()
    name = getattr(function, "__name__", "operation")
    schema: Schema = {"name": name, "description": summary, "parameters": arguments}
    if "return" in hints:
        with suppress(NotDescribable):  # the model never has to write a result, so any type will do
            schema["return"] = _of_type(hints["return"])
            if (text := _section(docstring, "Returns", ("Raises",))) is not None:
                schema["return"] |= {"description": text.strip()}
    return {"type": "function", "function": schema}


def _section(docstring: str, heading: str, later_headings: Sequence[str]) -> str | None:
    found = re.search(rf"\n\s*{heading}:\n", docstring)
    return re.split("|".join(f"{later}:" for later in later_headings), docstring[found.end() :])[0] if found else None


def _argument_texts(section: str) -> dict[str, str]:
    """A line that looks like an argument continues the one before it if it is indented further."""
    lines: dict[str, list[str]] = {}
    latest: re.Match[str] | None = None
    for line in section.split("\n"):
        is_deeper = latest and line.startswith((latest["indent"] + " ", latest["indent"] + "\t"))
        if not is_deeper and (found := _ARGUMENT.match(line)):
            latest, lines[found["name"]] = found, [found["text"]]
        elif latest:
            lines[latest["name"]].append(line)
    return {name: " ".join(filter(None, map(str.strip, own))) for name, own in lines.items()}


def _described(text: str) -> Schema:
    if not (found := _CHOICES.search(text)):
        return {"description": text}
    try:
        choices = [choice.strip() if isinstance(choice, str) else choice for choice in json.loads(found[1])]
    except (ValueError, TypeError):
        raise NotDescribable(f"{found[0]} does not hold a JSON list") from None
    return {"enum": choices, "description": text[: found.start()].strip()}


def _of_type(hint: Any) -> Schema:
    container, inner = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return {}
    if container in (Union, UnionType):
        return _of_union([_of_type(each) for each in inner if each is not NoneType], NoneType in inner)
    if container is Literal:
        return _of_values(inner)
    if isinstance(container, type) and issubclass(container, Enum):
        return _of_values([member.value for member in container])
    if container not in _TYPES or (container is tuple and (len(inner) == 1 or ... in inner)):
        raise NotDescribable(f"the type {getattr(hint, '__name__', hint) if not inner else hint} has no JSON schema")
    schema: Schema = {"type": _TYPES[container]}
    if inner and container is list:
        schema["items"] = _of_type(inner[0])
    elif inner and container is tuple:
        schema["prefixItems"] = [_of_type(each) for each in inner]
    elif len(inner) == 2:
        schema["additionalProperties"] = _of_type(inner[1])
    return schema


def _of_union(options: list[Schema], allows_none: bool) -> Schema:
    if len(options) == 1:
        schema = options[0]
    elif all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        schema = _typed(sorted({option["type"] for option in options}))
    else:
        schema = {"anyOf": options}
    return schema | {"nullable": True} if allows_none else schema


def _of_values(values: Sequence[Any]) -> Schema:
    if not values or any(type(value) not in _SCALARS for value in values):
        raise NotDescribable(f"the choices {list(values)} are not JSON strings, numbers or booleans")
    return _typed(list(dict.fromkeys(_SCALARS[type(value)] for value in values))) | {"enum": list(values)}


def _typed(names: list[str]) -> Schema:
    return {"type": names[0] if len(names) == 1 else names}
