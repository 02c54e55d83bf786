"""Finds the tools and environments that a config names, and checks them against TRL's protocol."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torchtune_neuron.config.method import Agent
from torchtune_neuron.config.named_code import described, find_code
from torchtune_neuron.tools.schemas import NotDescribable, Schema, schema_of
from torchtune_neuron.utils.errors import UserError

_NOT_TOOLS = ("reset", "get_reward")


@dataclass(frozen=True)
class Toolbox:
    """What one kind of episode may call: the plain functions, and the public methods of its environment, if any."""

    functions: dict[str, Callable[..., Any]]
    factory: Callable[[], Any] | None
    environment_type: Any  # the class of what `factory` returns
    schemas: list[Schema]  # of the functions, and then of the methods in alphabetical order

    @property
    def gives_reward(self) -> bool:
        return hasattr(self.environment_type, "get_reward")

    def tools_of(self, environment: Any) -> dict[str, Callable[..., Any]]:
        return self.functions | {name: getattr(environment, name) for name in _methods(self.environment_type)}


def load_toolboxes(agent: Agent) -> dict[str | None, Toolbox]:
    """Returns a toolbox for each value of a row's `environment` column, or one under None if no column chooses."""
    functions = [find_code(name, "grpo.tools") for name in agent.tools]
    schemas = [_schema(function, name, "grpo.tools") for function, name in zip(functions, agent.tools, strict=True)]
    by_name = dict(zip(_distinct_names(schemas), functions, strict=True))
    if not agent.environments:
        return {None: Toolbox(by_name, None, None, schemas)}
    toolboxes = {}
    for choice, name in agent.environments:
        kind = _environment_type(factory := find_code(name, "grpo.environment"), name)
        own = [_schema(getattr(kind, method), f"{name}.{method}", "grpo.environment") for method in _methods(kind)]
        _distinct_names(schemas + own)
        toolboxes[choice] = Toolbox(by_name, factory, kind, schemas + own)
    return toolboxes


@cache  # so that a function which makes environments is called only once to find their class
def _environment_type(factory: Callable[[], Any], name: str) -> type:
    try:
        kind = factory if isinstance(factory, type) else type(factory())
    except Exception as error:
        raise UserError(f"grpo.environment: calling {name} with no arguments failed: {described(error)}") from None
    if not callable(getattr(kind, "reset", None)):
        raise UserError(
            f"grpo.environment: {kind.__name__} needs a method reset(self, **row), which starts an episode."
        )
    return kind


def _methods(kind: type | None) -> list[str]:
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)] if kind else []
    return [name for name in names if not name.startswith("_") and name not in _NOT_TOOLS]


def _schema(function: Callable[..., Any], name: str, key: str) -> Schema:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UserError(f"{key}: {name} cannot be a tool, because it yields. Make it return its result.")
    try:
        return schema_of(function)
    except NotDescribable as problem:
        remedy = "A tool needs type hints, and a docstring that describes each argument under 'Args:'."
        if key == "grpo.environment":
            remedy += " If the method is not a tool, start its name with an underscore."
        raise UserError(f"{key}: {name} cannot be a tool, because {problem}. {remedy}") from None


def _distinct_names(schemas: list[Schema]) -> list[str]:
    names = [schema["function"]["name"] for schema in schemas]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"Two tools are named '{name}', so a call could mean either. Rename one.")
    return names
