"""Copy a built-in recipe, config or hardware profile, so that you can edit it."""

import argparse
from pathlib import Path

from torchtune_neuron.utils.catalog import CONFIGS, PROFILES, RECIPES
from torchtune_neuron.utils.console import show
from torchtune_neuron.utils.errors import UserError, suggest
from torchtune_neuron.utils.files import write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="a name from `tune ls`")
    parser.add_argument("destination", type=Path, help="a file or a folder")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("-f", "--force", action="store_true", help="overwrite an existing file")
    existing.add_argument("-n", "--no-clobber", action="store_true", help="keep an existing file, without an error")
    parser.add_argument("--make-parents", action="store_true", help="create missing folders")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.cli.cat import config_text
    from torchtune_neuron.config.torchtune import RECIPE_ALIASES, config_alias

    name = RECIPE_ALIASES.get(arguments.name, arguments.name)
    known = PROFILES.built_in() | CONFIGS.built_in() | RECIPES.built_in()
    alias = config_alias(name)
    if not alias and name not in known:
        raise UserError(f"'{name}' is not a built-in recipe or config. {suggest(name, known)}")
    source, target = known[alias.name if alias else name], arguments.destination.expanduser()
    if target.is_dir():
        target /= (alias.name if alias else name) + source.suffix
    elif target.suffix != source.suffix:
        target = target.with_name(target.name + source.suffix)
    if target.exists() and arguments.no_clobber:
        show(f"{target} exists, and was not overwritten.")
        return
    if not (target.parent.is_dir() or arguments.make_parents):
        raise UserError(f"There is no folder {target.parent}. Create it, or add --make-parents.")
    text = config_text(name) if alias else source.read_text(encoding="utf-8")
    try:
        if target.is_file() and not arguments.force and target.read_bytes() != text.encode():
            raise UserError(f"{target} exists, and differs from {name}. Choose another name, or add --force.")
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, text)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}.") from None
    show(f"Copied to {target}")
