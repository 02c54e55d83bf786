"""The parts of Ollama's Go template that write the list of tools, and the arguments of calls."""

import json
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from torchtune_neuron.exporting.chat_layout import Layout
from torchtune_neuron.exporting.go_actions import action, choice, failure, json_writer, loop, printed, quoted, switch
from torchtune_neuron.exporting.trained_tools import argument_names, as_ollama_passes

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
PROBE_TOOL = {"type": "function", "function": {"name": "Zq7toolZq7", "description": "Z.", "parameters": _PARAMETERS}}
_OTHER_TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": {"properties": {}}}}
_LAST_PLACE = 32  # arguments past this place in a schema are written in alphabetical order
_AWKWARD = 'it\'s "é" <\\\n>'


class CannotWrite(Exception):
    """Ollama cannot write or read tools as the chat template does. The message gives the reason."""


class ToolList:
    """Writes a tool of training as it was trained. Any other is rebuilt from its parts, if the template prints JSON."""

    def __init__(self, render: Callable[[list[Any]], str], known: list[Any]) -> None:
        """`render` returns the prompt of one fixed chat with the given tools."""
        self._render = render
        one, other = render([PROBE_TOOL]), render([_OTHER_TOOL])
        self._before, self._after = commonprefix([one, other]), commonprefix([one[::-1], other[::-1]])[::-1]
        self._writer = ""
        for indent in (None, 2, 4):
            if (text := json.dumps(PROBE_TOOL, indent=indent)) in one:
                self._before, _, self._after = one.partition(text)
                self._writer = json_writer("tool", indent)
        self.probe_text = self._text_of([PROBE_TOOL])
        self._separator = self._text_of([PROBE_TOOL] * 2).removeprefix(self.probe_text).removesuffix(self.probe_text)
        three = self._separator.join([self.probe_text, self._text_of([_OTHER_TOOL]), self.probe_text])
        if self._text_of([PROBE_TOOL, _OTHER_TOOL, PROBE_TOOL]) != three:
            raise CannotWrite("the chat template does not list tools one after another")
        self._known = {as_ollama_passes(tool): printed(self._text_of([tool])) for tool in reversed(known)}
        if not (self._known or self._writer):
            raise CannotWrite("the chat template does not list tools as JSON, and the model has no record of its tools")

    @property
    def writes_new_tools(self) -> bool:
        return bool(self._writer)

    def definitions(self) -> str:
        """Defines the template "tools", which takes the list."""
        new = _new_tool() if self._writer else failure("this model takes only the tools that it was trained with")
        tool = action("$seen := json .Function") + switch("$seen", self._known, new)
        listing = loop("$n, $_ := .", choice("$n", printed(self._separator)), tool)
        return self._writer + action('define "tools"') + listing + action("end")

    def _text_of(self, tools: list[Any]) -> str:
        text = self._render(tools)
        if not (text.startswith(self._before) and text.endswith(self._after)):
            raise CannotWrite("the chat template's text around the tools depends on the tools")
        return text.removeprefix(self._before).removesuffix(self._after)


def _new_tool() -> str:
    """Returns actions that print a tool with its keys in the usual order, and its required parameters first."""

    def add(*parts: str) -> str:
        return action(f"$json = print $json {' '.join(parts)}")

    def field(key: str, value: str, before: str = ",") -> str:
        return add(quoted(f'{before}"{key}":'), f"(json {value})")

    entry = add("$comma", "(json $key)", '":"', "(json $schema)") + action('$comma = ","')
    properties = "$key, $schema := $given.Properties"
    return "".join(
        [
            action("$given := .Function.Parameters"),
            action("$json := " + quoted('{"type":"function","function":{')),
            field("name", ".Function.Name", ""),
            field("description", ".Function.Description"),
            field("type", "$given.Type", ',"parameters":{'),
            choice("$given.Defs", field("$defs", "$given.Defs")),
            add(quoted(',"properties":{')),
            action('$comma := ""'),
            loop("$required := $given.Required", loop(properties, choice("eq $key $required", entry))),
            loop(
                properties,
                action("$is_left := true"),
                loop("$given.Required", choice("eq . $key", action("$is_left = false"))),
                choice("$is_left", entry),
            ),
            add('"}"'),
            choice("$given.Required", field("required", "$given.Required")),
            add('"}}}"'),
            action('template "tool" $json'),
        ]
    )


def each_argument(known: list[Any], body: str) -> str:
    """Returns actions that run `body` for each `$key` and `$value` of `$call`.

    Ollama forgets their order. They get that of the recorded schema, or else that of the request's `required`.
    """
    places = {
        f"{tool['function']['name']} {key}": action(f"$place = {place}")
        for tool in reversed(known)
        for place, key in enumerate(argument_names(tool)[:_LAST_PLACE])
    }
    required = loop("$n, $_ := $required", choice(f"and (eq . $key) (lt $n {_LAST_PLACE})", action("$place = $n")))
    return "".join(
        [
            action("$required := slice $.Messages 0 0"),
            loop("$.Tools", choice("eq .Function.Name $called", action("$required = .Function.Parameters.Required"))),
            loop(
                f"$turn := {_LAST_PLACE + 1}",
                loop(
                    "$key, $value := $call.Function.Arguments",
                    action(f"$place := {_LAST_PLACE}"),
                    action('$name := print $called " " $key'),
                    switch("$name", places, required),
                    choice("eq $place $turn", body),
                ),
            ),
        ]
    )


def argument_value(layout: Layout) -> str:
    """Returns actions that print `$value` as the chat template prints a value of its type."""
    before, _, after = (layout.text("Q 1", value=lambda _: 987654321) or "").partition("987654321")

    def written(value: Any) -> str:
        text = layout.text("Q 1", value=lambda _: value) or ""
        if not (text.startswith(before) and text.endswith(after)):
            raise CannotWrite("the chat template's text around an argument depends on its value")
        return text.removeprefix(before).removesuffix(after)

    def styled(value: Any) -> str:
        text = written(value)
        if text == json.dumps(value, ensure_ascii=False):
            return action('template "json" json $value')
        if text == repr(value):
            return action('template "python" json $value')
        if isinstance(value, str) and value in text:
            return action("$value").join(map(printed, text.split(value)))
        return failure(f"Ollama cannot write an argument of type {type(value).__name__} as this model was trained")

    types = {
        "string": styled(_AWKWARD),
        "bool": choice("$value", printed(written(True)), printed(written(False))),
        "<nil>": printed(written(None)),
        # Go's JSON has no exponent until 1e-7, where Python's has one from 1e-5.
        "float64": choice("and (lt $value 1.0) (gt $value -1.0)", action("$value"), action("json $value")),
        "[]interface {}": styled(["é", 1, True, {"a": None}]),
    }
    return switch('(printf "%T" $value)', types, styled({"a": ["é", False]}))
