"""The `tune` command. Each subcommand has its own file, and defers slow imports until it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from torchtune_neuron.utils.console import command_line, log
from torchtune_neuron.utils.version import __version__

_COMMANDS = (
    "run", "sweep", "data", "plan", "generate", "serve", "eval", "compare", "export", "merge", "download", "upload",
    "ls", "cp", "cat", "validate", "migrate", "doctor", "completion",
)  # fmt: skip
_ONLY_READING = ("validate", "cat", "migrate")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="tune", description="Finetune Llama, Mistral, Gemma and Qwen.")
    parser.add_argument("--version", action="version", version=f"torchtune-neuron {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands = {name: importlib.import_module(f"{__name__}.{name}") for name in _COMMANDS}
    for name, command in commands.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    if "_ARGCOMPLETE" in os.environ:  # the shell is asking for completions
        import argcomplete

        argcomplete.autocomplete(parser)
    if not arguments or arguments[0] not in commands:
        parser.parse_args(arguments or ["--help"])
    name, *rest = arguments
    # A read-only command must not import from the working folder: even one of torch's optional imports could pick up a
    # file that came with someone else's config.
    only_reads = name in _ONLY_READING and not any(word.startswith("--r") for word in rest)  # --recipe runs code
    if os.getcwd() not in sys.path and not only_reads:
        sys.path.append(os.getcwd())  # for a `_component_` beside the config
    with command_line():
        if find_spec("torchtune"):
            log.warning(
                "torchtune is also installed, and has its own `tune` command. `python -m torchtune_neuron` always runs "
                "this package's."
            )
        try:
            parse = subparsers.choices[name].parse_intermixed_args
            if name in ("run", "sweep"):  # they take their arguments raw
                if not rest or {"-h", "--help"} & set(rest):
                    parse(["--help"])
                commands[name].run(rest)
            else:
                commands[name].run(parse(rest))
            sys.stdout.flush()
        except BrokenPipeError:  # as under `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
