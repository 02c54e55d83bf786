"""Converts tool schemas, tool calls and tool results from any API's format into the one that chat templates read."""

from typing import Any

from torchtune_neuron.config.schema import as_list
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes import spellings
from torchtune_neuron.data.shapes.cells import as_json, as_structure, as_text, fields_of, shown, text_of_block
from torchtune_neuron.data.shapes.spellings import first_of
from torchtune_neuron.tokenizers.message_form import ObjectResult
from torchtune_neuron.tokenizers.template import Message
from torchtune_neuron.tokenizers.tool_calls import ParsedArguments

_CALL_KEYS = {*spellings.NAME_KEYS, *spellings.ARGUMENTS_KEYS, *spellings.CALL_ID_KEYS, *spellings.CALL_NOTES}


def read_tools(value: Any) -> list[Any] | None:
    """Returns each tool as `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    given = as_structure(value, "tools") if value else None
    tools: list[Any] = []
    for entry in as_list(given or None):
        if not isinstance(tool := as_structure(entry, "tools"), dict):
            raise BadRow("'tools' must be a list of JSON schemas")
        if "name" not in tool and (inner := first_of(fields_of(tool), spellings.TOOL_LIST_KEYS)):
            tools += read_tools(inner) or ()
        else:
            tools.append(_wrapped(tool))
    return tools or None


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool if "type" in tool else {"type": "function", **tool}
    if "name" not in tool:  # a tool that is built into a service, such as {"type": "web_search"}
        return tool
    function = {}
    for key, value in tool.items():
        if key.lower() in spellings.SCHEMA_KEYS:
            function["parameters"] = value.get("json", value) if isinstance(value, dict) else value
        elif key not in ("type", "cache_control"):
            function[key] = value
    return {"type": "function", "function": function}


def read_calls(value: Any) -> list[dict[str, Any]]:
    calls = as_structure(value, "tool_calls")
    return [_read_call(as_structure(call, "tool_calls")) for call in (calls if isinstance(calls, list) else [calls])]


def _read_call(call: Any) -> dict[str, Any]:
    outer = fields_of(call) if isinstance(call, dict) else {}
    is_wrapped = isinstance(outer.get("function"), dict)
    function = fields_of(outer["function"]) if is_wrapped else outer
    if not isinstance(name := first_of(function, spellings.NAME_KEYS), str):
        raise BadRow(f"a tool call needs a function name, but is {shown(call)}")
    candidates = (level.get(key) for level in (function, outer) for key in spellings.ARGUMENTS_KEYS)
    given: Any = next(filter(None, candidates), {})
    if not function.keys() & spellings.ARGUMENTS_KEYS and (unknown := sorted(function.keys() - _CALL_KEYS)):
        raise BadRow(
            f"the call of {name} has {unknown[0]!r}, and no 'arguments'. If that key contains the arguments, rename it"
        )
    arguments = as_structure(given, "arguments")
    if isinstance(given, str) and isinstance(arguments, dict):
        arguments = ParsedArguments(arguments, given)
    called = {"name": name, "arguments": arguments}
    if is_wrapped:  # some templates print the whole object, so its order of keys is kept
        called = {key: value for key, value in function.items() if key in called or key not in _CALL_KEYS} | called
    identity = first_of(outer, spellings.CALL_ID_KEYS)
    return {**({"id": identity} if identity else {}), "type": "function", "function": called}


def read_result(block: Any) -> Message:
    """Converts a tool result block into a tool message."""
    if not isinstance(block, dict):
        raise BadRow(f"a tool's result must be an object, not {shown(block)}")
    fields = fields_of(block)
    named = {"name": fields.get("name"), "tool_call_id": first_of(fields, spellings.CALL_ID_KEYS)}
    content = result_text(first_of(fields, spellings.RESULT_KEYS))
    return {"role": "tool", "content": content, **{key: value for key, value in named.items() if value}}


def read_responses(value: Any) -> list[Message]:
    """Converts `tool_responses` into tool messages. Each also keeps that key, for templates that read it."""
    given = as_structure(value, "tool_responses")
    responses = given if isinstance(given, list) else [given]
    results = [read_result(response) for response in responses]
    for result, response in zip(results, responses, strict=True):
        if not fields_of(response).keys() & spellings.RESULT_KEYS:
            raise BadRow(f"each of 'tool_responses' needs a 'response', but one is {shown(response)}")
        content = first_of(fields_of(response), spellings.RESULT_KEYS)
        result["tool_responses"] = [{"name": result.get("name", "unknown"), "response": content}]
    return results


def result_text(content: Any) -> str:
    """Returns a tool's result as text.

    A result may be any JSON, so only a list of nothing but text blocks is read as blocks.
    """
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict) and [*content[0]] == ["json"]:
        content = content[0]["json"]
        return ObjectResult.of(content, as_json(content))
    if isinstance(content, dict) or (isinstance(content, list) and None in map(text_of_block, content)):
        return ObjectResult.of(content, as_json(content))
    return "" if content is None else as_text(content)
