"""Show what a model will be trained on, without downloading weights."""

import argparse
import json
import os
import sys

from torchtune_neuron.cli.arguments import add_config, config_of, number
from torchtune_neuron.utils.console import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--samples", type=number(int, 0), default=2, help="how many samples to show (default: 2)")
    parser.add_argument("--json", action="store_true", help="print every token sequence as a line of JSON")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.data import preview
    from torchtune_neuron.data.quality import quality_warnings
    from torchtune_neuron.job.job import prepare

    config = config_of(arguments)
    is_plain = config.training_method().rows == "chats" and not arguments.recipe
    job, data, batches = prepare(config, rows="chats or pairs" if is_plain else None)
    if arguments.json:
        sys.stdout.writelines(json.dumps(record) + "\n" for record in preview.records(preview.trained_samples(data)))
    else:
        in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(*preview.describe(data, batches, job.chat_format.tokenizer, arguments.samples, in_colour), sep="\n")
    sys.stdout.flush()
    for warning in quality_warnings(data.train, job.chat_format.tokenizer):
        log.warning(warning)
