"""Arguments that several subcommands share."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchtune_neuron.config import Config


def add_config(parser: argparse.ArgumentParser, *, as_flag: bool = True) -> None:
    parser.add_argument("--config" if as_flag else "config", help="a YAML file, or a name from `tune ls`")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config keys to set")
    parser.add_argument("--recipe", help="the recipe whose keys to accept (default: inferred from the config)")


def config_of(arguments: argparse.Namespace) -> "Config":
    from torchtune_neuron.config.loading import built_in_schema, load_config

    if arguments.recipe:
        from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of

        schema = schema_of(load_recipe(find_recipe(arguments.recipe)))
    else:
        schema = built_in_schema(arguments.config, arguments.overrides)
    return load_config(schema, arguments.config, arguments.overrides)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, or the folder of a model, an adapter or a run")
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
