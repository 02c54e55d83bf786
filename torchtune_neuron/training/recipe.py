"""Finds and imports a recipe, and runs it in this process."""

import argparse
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchtune_neuron.config import Config, load_config, torchtune
from torchtune_neuron.utils.catalog import RECIPES
from torchtune_neuron.utils.console import command_line
from torchtune_neuron.utils.errors import UserError

Recipe = Callable[[Any], None]


def launch(main: Recipe, arguments: Sequence[str] | None = None) -> None:
    """Calls `main` in this process, with the config from the command line: `[--config FILE] [key=value ...]`."""
    with command_line():
        config = load_config(schema_of(main), *config_and_overrides(arguments))
        if config.ray:
            raise UserError("The ray section needs the launcher. Start the recipe with `tune run`, not with python.")
        main(config)


def find_recipe(name: str) -> Path:
    """Returns a recipe's file, given a built-in recipe's name, a torchtune recipe's name, or a path."""
    if name not in RECIPES.built_in() and not Path(name).is_file() and not name.endswith(".py"):
        torchtune.refuse_missing_recipe(name)
    return RECIPES.find(torchtune.RECIPE_ALIASES.get(name, name))


def load_recipe(path: Path) -> Recipe:
    spec = importlib.util.spec_from_file_location(f"recipe_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file. A config goes after the recipe, with --config.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(getattr(module, "main", None)):
        raise UserError(f"{path} has no main(config). Start from a built-in recipe: tune cp sft .")
    return module.main


def schema_of(main: Recipe) -> type[Config]:
    first = next(iter(inspect.signature(main).parameters), "")
    schema = typing.get_type_hints(main).get(first)
    if not (isinstance(schema, type) and issubclass(schema, Config)):
        raise UserError(
            "A recipe's main needs a type annotation to declare its config keys: def main(config: Config). "
            "A subclass of Config also works."
        )
    return schema


def config_and_overrides(arguments: Sequence[str] | None) -> tuple[str | None, list[str]]:
    parser = argparse.ArgumentParser(prog="tune run RECIPE")
    parser.add_argument("--config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parsed, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        key = flag.lstrip("-").replace("-", "_")
        raise UserError(
            f"Unknown flag {flag}. Write a config key without dashes, as in {key}=VALUE. "
            "torchrun's flags go before the recipe."
        )
    return parsed.config, parsed.overrides
