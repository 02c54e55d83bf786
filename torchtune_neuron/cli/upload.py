"""Publish a run's final/ or adapter/ folder on the Hugging Face Hub."""

import argparse
from pathlib import Path

from torchtune_neuron.utils.console import show
from torchtune_neuron.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a run's final/ or adapter/ folder")
    parser.add_argument("repo_id", help="such as your-name/your-model")
    parser.add_argument("--public", action="store_true", help="make the repository public (default: private)")
    parser.add_argument("--base-model", help="the base model's Hub id, if the run started from a local folder")
    parser.add_argument("--hf-token", help="a Hub token (default: HF_TOKEN, or the one from `hf auth login`)")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.exporting.upload import upload

    folder = arguments.folder.expanduser()
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise UserError(f"{folder} contains no model or adapter. Name a run's final/ or adapter/ folder.")
    show(upload(folder, arguments.repo_id, arguments.hf_token, private=not arguments.public, base=arguments.base_model))
