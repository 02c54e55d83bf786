"""List the built-in recipes, configs and hardware profiles."""

import argparse
import textwrap

from torchtune_neuron.utils.catalog import CONFIGS, PROFILES, RECIPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Any config runs with any recipe that accepts its keys."


def run(arguments: argparse.Namespace) -> None:
    print("RECIPES")
    same_as = {stem: f"The same as {name}." for name, stem in RECIPES.other_names.items()}
    for name, path in RECIPES.built_in().items():
        summary = same_as.get(name) or path.read_text().partition("\n")[0].strip('"')
        print(f"  {name:30}{summary}")
    for title, catalog in (("CONFIGS", CONFIGS), ("HARDWARE PROFILES", PROFILES)):
        names = textwrap.fill(
            "  ".join(catalog.built_in()), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )
        print(f"\n{title}\n{names}")
