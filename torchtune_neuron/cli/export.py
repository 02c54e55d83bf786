"""Write a model as one GGUF file for llama.cpp, with a Modelfile for Ollama."""

import argparse
from pathlib import Path

from torchtune_neuron.cli.arguments import add_saved_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_model(parser)
    parser.add_argument("--format", choices=("gguf",), default="gguf", help="the file format")
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=("q8_0", "f16", "bf16", "f32"),
        default="q8_0",
        help="how the weights are stored (default: q8_0)",
    )
    parser.add_argument("--output", type=Path, default=Path("model.gguf"), help="the file (default: model.gguf)")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.exporting.gguf_file import export_gguf
    from torchtune_neuron.generation.loading import SavedModel

    saved = SavedModel(arguments.model, base_model=arguments.base_model)
    export_gguf(saved, arguments.output.expanduser(), arguments.quantize)
