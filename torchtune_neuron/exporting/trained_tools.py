"""The tools that a model was trained with, and what is left of each once a server has parsed a request.

An exported template recognises a tool by what is left, and writes it as training did.
"""

import json
from typing import Any

from torchtune_neuron.generation.loading import SavedModel

_GO_ESCAPES = str.maketrans({char: rf"\u{ord(char):04x}" for char in "<>&\u2028\u2029"})


def trained_tools(saved: SavedModel) -> list[Any]:
    """Returns the recorded tools that are functions. Servers accept no other kind."""
    tools = saved.prompting.tools if saved.prompting else []
    return [tool for tool in tools if isinstance(_object(_object(tool).get("function")).get("name"), str)]


def argument_names(tool: dict[str, Any]) -> list[str]:
    return list(_object(_object(tool["function"].get("parameters")).get("properties")))


def as_llama_cpp_passes(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    kept = {"description": function.get("description", ""), "parameters": function.get("parameters", {})}
    return {"type": "function", "function": {"name": function["name"], **kept}}


def as_ollama_passes(tool: dict[str, Any]) -> str:
    """Returns what `json .Function` prints in a Go template."""
    function = tool["function"]
    given = _object(function.get("parameters"))
    parameters = {"type": given.get("type") or ""}
    parameters |= {key: _untyped(given[key]) for key in ("$defs", "items") if given.get(key) is not None}
    parameters |= {"required": given["required"]} if given.get("required") else {}
    properties = given.get("properties")
    parameters["properties"] = None if properties is None else dict(sorted(_properties(properties).items()))
    kept = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
    return json.dumps(kept, ensure_ascii=False, separators=(",", ":")).translate(_GO_ESCAPES)


def _properties(given: Any) -> dict[str, Any]:
    return {name: _property(_object(schema)) for name, schema in _object(given).items()}


def _property(given: dict[str, Any]) -> dict[str, Any]:
    kind, options = given.get("type"), given.get("anyOf")
    kept = {
        "anyOf": [_property(_object(option)) for option in options] if isinstance(options, list) and options else None,
        "type": kind[0] if isinstance(kind, list) and len(kind) == 1 else kind or None,
        "items": _untyped(given.get("items")),
        "description": given.get("description") or None,
        "enum": _untyped(given.get("enum") or None),
        "properties": None if given.get("properties") is None else _properties(given["properties"]),
        "required": given.get("required") or None,
    }
    return {key: value for key, value in kept.items() if value is not None}


def _untyped(value: Any) -> Any:
    """Returns JSON as Go keeps it when it has no type for it: with sorted keys, and one kind of number."""
    if isinstance(value, dict):
        return {key: _untyped(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
