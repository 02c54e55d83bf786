"""Finds how a chat template expects tool calls to be passed. DeepSeek's need arguments as text, or null content."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

_NAME, _ARGUMENTS = "Zq7nameZq7", {"Zq7keyZq7": "Zq7valueZq7"}


class ParsedArguments(dict[str, Any]):
    """Arguments that a row gave as JSON text. A template that expects text gets the original text."""

    def __init__(self, values: dict[str, Any], text: str) -> None:
        super().__init__(values)
        self._text = text  # the sandbox hides names with a leading underscore, so this cannot shadow an argument


class CallForm(NamedTuple):
    arguments_as_text: bool = False
    null_content: bool = False

    def apply(self, message: dict[str, Any]) -> dict[str, Any]:
        if not any(self) or not message.get("tool_calls"):
            return message
        calls = [_with_text(call) if self.arguments_as_text else call for call in message["tool_calls"]]
        return message | {"tool_calls": calls, "content": message["content"] or (None if self.null_content else "")}


def find_call_form(render: Callable[[list[dict[str, Any]]], str], refusal: type[Exception]) -> CallForm:
    """Returns the first form with which `render` writes a complete call, or the usual form if none works."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    question, answer = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}
    for form in (CallForm(as_text, null) for null in (False, True) for as_text in (False, True)):
        with suppress(refusal):
            text = render([question, form.apply(answer)])
            if _NAME in text and _ARGUMENTS["Zq7keyZq7"] in text and repr(_ARGUMENTS) not in text:
                return form
    return CallForm()


def _with_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = getattr(arguments, "_text", None) or json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}
