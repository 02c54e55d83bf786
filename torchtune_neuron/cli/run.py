"""Run a recipe."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tune run [torchrun flags] RECIPE [--config NAME_OR_FILE] [key=value ...]"
    parser.epilog = "With no torchrun flag, a distributed recipe starts on every local device."
    parser.add_argument("recipe", help="a name from `tune ls`, or a Python file")
    parser.add_argument("--config", help="a YAML file, or a name from `tune ls`")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config keys to set")


def run(arguments: list[str]) -> None:
    """Starts the recipe. It takes the raw arguments, because only torchrun's parser knows where its flags end."""
    from torchtune_neuron.launcher.start import start

    start(arguments)
