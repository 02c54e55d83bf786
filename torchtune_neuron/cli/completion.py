"""Print a script that makes the Tab key complete commands, flags, recipes and config keys."""

import argparse
from collections.abc import Iterator
from typing import Any

from torchtune_neuron.utils.catalog import Catalog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'In ~/.bashrc, add: eval "$(tune completion bash)"'
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def run(arguments: argparse.Namespace) -> None:
    import argcomplete

    print(argcomplete.shellcode(["tune"], shell=arguments.shell))


def complete_names(argument: Any, *catalogs: Catalog) -> None:
    """Makes an argument complete to the catalogs' names, and to files of their kinds."""

    def names(prefix: str, **context: Any) -> list[str]:
        from argcomplete.completers import FilesCompleter

        files = FilesCompleter([catalog.suffix.removeprefix(".") for catalog in catalogs])
        return [name for catalog in catalogs for name in catalog.built_in()] + files(prefix)

    argument.completer = names


def complete_keys(argument: Any) -> None:
    """Makes an argument complete to `key=`, and after that to the key's choices or to files."""
    argument.completer = _overrides


def _overrides(prefix: str, **context: Any) -> list[str]:
    from argcomplete.completers import FilesCompleter

    from torchtune_neuron.config.loading import SCHEMAS
    from torchtune_neuron.config.schema import Config

    choices = {key: values for schema in (Config, *SCHEMAS.values()) for key, values in _keys(schema)}
    key, equals, value = prefix.partition("=")
    if equals:
        return [f"{key}={text}" for text in choices.get(key) or FilesCompleter()(value)]
    # A section's keys are offered only after its dot, to keep the list short.
    return [f"{name}=" for name in choices if name.count(".") <= prefix.count(".")] + [
        f"{name.rpartition('.')[0]}." for name in choices if name.count(".") == prefix.count(".") + 1
    ]


def _keys(section: Any, prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yields each dotted key of a section, with its values if it takes only a few."""
    from torchtune_neuron.config.typed import choices_of, field_types, options

    for name, expected in field_types(section).items():
        yield prefix + name, choices_of(expected)
        for option in options(expected):
            yield from _keys(option, f"{prefix}{name}.")
