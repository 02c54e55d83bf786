"""Download a model from the Hugging Face Hub, skipping duplicate copies of its weights."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from torchtune_neuron.utils.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo_id", help="such as Qwen/Qwen3-4B")
    parser.add_argument("--output-dir", type=Path, help="where to put the files (default: the Hub's cache)")
    parser.add_argument("--revision", help="a branch, tag or commit (default: main)")
    parser.add_argument("--hf-token", help="a Hub token (default: HF_TOKEN, or the one from `hf auth login`)")
    parser.add_argument("--ignore-patterns", action="append", default=[], help="a glob of files to leave out")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.utils.hub import download

    name, target, revision = arguments.repo_id, arguments.output_dir, arguments.revision
    folder = download(name, target and target.expanduser(), arguments.hf_token, arguments.ignore_patterns, revision)
    if not (target or revision):
        with contextlib.suppress(OSError):  # torchtune's configs look here; anything already here is kept
            Path(tempfile.gettempdir(), name.rpartition("/")[2]).symlink_to(folder)
    keys = f"model={name} model_revision={revision}" if revision else f"model={name}"
    show(f"{name} is in {folder}\n{keys} now works offline.")
