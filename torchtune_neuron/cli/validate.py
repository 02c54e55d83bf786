"""Check a config's keys, types and ranges, without downloading or running its code. It may be a torchtune config."""

import argparse

from torchtune_neuron.cli.arguments import add_config, config_of
from torchtune_neuron.utils.console import log, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, as_flag=False)


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.config.component import without_foreign_code
    from torchtune_neuron.config.hardware import with_profiles
    from torchtune_neuron.config.loading import check_named_code

    with without_foreign_code() as unchecked:
        config = with_profiles(config_of(arguments), parameters=10**15)  # so that every rule of a profile is tried
        check_named_code(config)
    if unchecked:
        log.warning(
            f"A run of this config imports {', '.join(dict.fromkeys(unchecked))}, which is code from outside torch "
            "and this package. It is not imported or checked here. Run only a config that you trust."
        )
    show(f"{arguments.config} is valid.")
