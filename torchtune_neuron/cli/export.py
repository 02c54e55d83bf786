"""Write a model as a GGUF file for llama.cpp and Ollama, or with 4-bit weights for vLLM."""

import argparse
from pathlib import Path

from torchtune_neuron.cli.arguments import add_saved_model
from torchtune_neuron.exporting.k_quants import K_TYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_model(parser)
    parser.add_argument("--format", choices=("gguf", "w4a16"), default="gguf", help="w4a16 is for vLLM (default: gguf)")
    parser.add_argument(
        "--quantize",
        type=str.lower,
        choices=("q8_0", "q5_0", "q4_0", *K_TYPES, "f16", "bf16", "f32"),
        help="how a GGUF file stores the weights (default: the model's qat setting, or else q8_0)",
    )
    parser.add_argument("--output", type=Path, help="the file or folder (default: model.gguf, or model-w4a16)")
    parser.add_argument("--no-measure", action="store_true", help="do not measure what quantization changed")
    parser.add_argument("--no-draft-head", action="store_true", help="leave out a base model's draft (MTP) head")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.exporting.exports import export_model
    from torchtune_neuron.exporting.opening import open_model

    output = arguments.output or Path("model.gguf" if arguments.format == "gguf" else "model-w4a16")
    saved = open_model(arguments.model, arguments.base_model)
    options = {"measures": not arguments.no_measure, "with_draft_head": not arguments.no_draft_head}
    export_model(saved, output.expanduser(), arguments.format, arguments.quantize, **options)
