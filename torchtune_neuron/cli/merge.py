"""Merge a LoRA adapter into its base model, and save the result as a Hugging Face model."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="a Hub id, or the folder of an adapter, a LoRA checkpoint or a LoRA run")
    parser.add_argument(
        "--base", "--base-model", help="the base model's folder or Hub id (default: the one that the adapter names)"
    )
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.exporting.merged_model import merge

    merge(arguments.adapter, arguments.base, arguments.output.expanduser())
