"""Run a recipe."""

import argparse

from torchtune_neuron.cli.arguments import add_overrides, add_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tune run [torchrun flags] [RECIPE] [--config NAME_OR_FILE] [key=value ...]"
    parser.epilog = "With no torchrun flag, a distributed recipe starts on every local device."
    add_recipe(parser)
    add_overrides(parser, "key=value", "config keys to set")


def run(arguments: list[str]) -> None:
    """Starts the recipe. It takes the raw arguments, because only torchrun's parser knows where its flags end."""
    from torchtune_neuron.launcher.start import start

    start(arguments)
