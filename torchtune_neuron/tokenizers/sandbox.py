"""Jinja's sandbox with limits on time and size, since a downloaded model may contain any template."""

import re
import time
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS, MAX_CHARACTERS = 10, 64 << 20  # for one chat
_DEADLINE = "the deadline"  # a template cannot name this variable, since it has a space
_GROWING = ("center", "indent", "ljust", "rjust", "zfill", "expandtabs", "batch", "slice", "wordwrap", "tojson")
_HUGE_WIDTH = re.compile(r"[%:][^\s%}a-zA-Z]{0,4}\d{8}")


class PastLimit(Exception):
    """Says which limit a template exceeded."""


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def limited(self, source: str) -> jinja2.Template:
        """Compiles a template so that every loop and assignment checks the limits."""
        self.globals.pop("lipsum", None)
        self.filters["within limits"] = _within_limits
        for name in self.filters.keys() & {*_GROWING, "replace", "join", "format"}:
            self.filters[name] = _checking(name, self.filters[name])
        tree = self.parse(source)
        for node in list(tree.find_all((nodes.For, nodes.Assign))):
            if isinstance(node, nodes.For):
                node.body.insert(0, nodes.ExprStmt(_checked(nodes.Const(None))))
                node.test = node.test and _checked(node.test)
            elif isinstance(node, nodes.Assign):
                node.node = _checked(node.node)
        return self.from_string(tree.set_lineno(1).set_environment(self))  # type: ignore[arg-type]

    def render(self, template: jinja2.Template, variables: dict[str, Any]) -> str:
        variables[_DEADLINE] = time.monotonic() + MAX_SECONDS
        # With `shared`, Jinja skips merging in its globals, which takes longer than rendering a short chat.
        return self.concat(template.root_render_func(template.new_context(variables, shared=True)))

    def concat(self, pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            if (size := size + len(piece)) > MAX_CHARACTERS:
                _require_size(size)
            kept.append(piece)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if isinstance(text := getattr(function, "__self__", None), str):
            _require_room(function.__name__, text, *arguments)
        else:  # a macro may call itself
            for value in (None, *arguments, *named.values()):
                _within_limits(context, value)
        return super().call(context, function, *arguments, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _require_room("format", left)
        elif isinstance(left, int) and isinstance(right, int):
            _require_size(1024 * left.bit_length() * (right if operator == "**" else 1))  # long numbers are slow
        elif isinstance(left, int) or isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _require_size(count * _length(repeated))
        return super().call_binop(context, operator, left, right)


def _checked(value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, "within limits", [], [], None, None)


@jinja2.pass_context
def _within_limits(context: Context, value: Any) -> Any:
    if time.monotonic() > context.parent[_DEADLINE]:
        raise PastLimit(f"takes longer than the limit of {MAX_SECONDS} seconds")
    if isinstance(value, str | list):
        _require_size(len(value))
    return value


def _checking(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        positional = arguments[1:] if hasattr(function, "jinja_pass_arg") else arguments
        given = [*positional, *named.values()]
        _require_room(name, *(given[1::-1] if name == "join" else given))
        return function(*arguments, **named)

    return call


def _require_room(name: str, value: Any, *arguments: Any) -> None:
    """Refuses a method or filter call whose result would exceed the size limit."""
    if name in _GROWING:
        _require_size(max((argument for argument in arguments if isinstance(argument, int)), default=0))
    elif name == "replace" and isinstance(value, str) and len(arguments) > 1:
        _require_size(value.count(str(arguments[0])) * _length(arguments[1]))
    elif name == "join" and arguments:
        _require_size(_length(value) * _length(arguments[0]))
    elif name == "format" and isinstance(value, str) and _HUGE_WIDTH.search(value):
        _require_size(MAX_CHARACTERS + 1)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | list | tuple | range) else 0


def _require_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise PastLimit(f"writes more than the limit of {MAX_CHARACTERS >> 20} million characters")
