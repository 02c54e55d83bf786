"""Arguments that several subcommands share."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from torchtune_neuron.cli.completion import complete_keys, complete_names
from torchtune_neuron.utils.catalog import CONFIGS, RECIPES

if TYPE_CHECKING:
    from torchtune_neuron.config import Config


def add_config(parser: argparse.ArgumentParser, *, as_flag: bool = True) -> None:
    _add_config_file(parser, "--config" if as_flag else "config")
    add_overrides(parser, "key=value", "config keys to set")
    recipe = parser.add_argument("--recipe", help="the recipe whose keys to accept (default: inferred from the config)")
    complete_names(recipe, RECIPES)


def add_recipe(parser: argparse.ArgumentParser) -> None:
    text = "a name from `tune ls`, or a Python file (default: sft, or the recipe that a config section is named after)"
    complete_names(parser.add_argument("recipe", nargs="?", help=text), RECIPES)
    _add_config_file(parser, "--config")


def add_overrides(parser: argparse.ArgumentParser, form: str, text: str) -> None:
    complete_keys(parser.add_argument("overrides", nargs="*", metavar=form, help=text))


def _add_config_file(parser: argparse.ArgumentParser, name: str) -> None:
    complete_names(parser.add_argument(name, help="a YAML file, or a name from `tune ls`"), CONFIGS)


def config_of(arguments: argparse.Namespace) -> "Config":
    from torchtune_neuron.config.loading import built_in_schema, load_config

    if arguments.recipe:
        from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of

        schema = schema_of(load_recipe(find_recipe(arguments.recipe)))
    else:
        schema = built_in_schema(arguments.config, arguments.overrides)
    return load_config(schema, arguments.config, arguments.overrides)


def add_saved_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, a GGUF file, or the folder of a model, an adapter or a run")
    parser.add_argument("--base-model", help="where an adapter's base model now is: a folder or a Hub id")


def add_model(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of a command that runs a model."""
    add_saved_model(parser)
    parser.add_argument("--device", default="auto", help="such as cpu or cuda (default: the best one available)")
    parser.add_argument(
        "--dtype", choices=("auto", "fp32", "bf16", "fp16"), default="auto", help="the precision to run the model in"
    )


def number(kind: type, low: float, high: float = float("inf")) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            limit = f" and at most {high}" if high < float("inf") else ""
            raise argparse.ArgumentTypeError(f"must be at least {low}{limit}")
        return value

    parse.__name__ = kind.__name__  # argparse shows this name in its error message
    return parse
