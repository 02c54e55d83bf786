"""Convert a torchtune config to a short torchtune-neuron config, and print it."""

import argparse

from torchtune_neuron.cli.arguments import number
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config keys to set")
    parser.add_argument(
        "--devices", type=number(int, 1), default=1, help="how many devices it ran on, which multiplies its batch size"
    )


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.config.component import without_foreign_code
    from torchtune_neuron.config.loading import built_in_schema, read_config
    from torchtune_neuron.config.typed import structure, without_defaults
    from torchtune_neuron.config.yaml_files import resolved, to_yaml
    from torchtune_neuron.utils.redaction import hidden

    schema = built_in_schema(arguments.config, arguments.overrides)
    values, notes = read_config(schema, arguments.config, arguments.overrides, arguments.devices)
    with without_foreign_code():
        structure(resolved(values), schema)
    for note in notes:
        log.info(note)
    print(printable(to_yaml(hidden(without_defaults(values, schema))), keep_layout=True), end="")
