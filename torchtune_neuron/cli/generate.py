"""Ask a model a question, chat with it, or have it answer a file of prompts."""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchtune_neuron.cli.arguments import add_model, number
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError, printable

if TYPE_CHECKING:
    from torchtune_neuron.tokenizers.template import Message

_MOST_SAMPLES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("prompt", nargs="?", help="the question; leave it out to chat, one typed line per turn")
    parser.add_argument("--image", action="append", default=[], help="an image for the first question; repeatable")
    parser.add_argument("--file", nargs="+", help="a dataset of prompts, and any key=value for reading it")
    parser.add_argument("--output", help="the file for the answers to --file (default: standard output)")
    parser.add_argument("--samples", type=number(int, 1, _MOST_SAMPLES), default=1, help="keep the best of this many")
    parser.add_argument("--reward", nargs="+", action="extend", help="what scores the answers, as in grpo.rewards")
    parser.add_argument("--classify", action="store_true", help="give each label's probability, and generate nothing")
    parser.add_argument("--labels", nargs="+", action="extend", help="for --classify (default: those of training)")
    parser.add_argument("--system", help="a system prompt (default: the one that the model was trained with)")
    parser.add_argument("--raw", action="store_true", help="continue the text, without a chat template")
    parser.add_argument("--max-new-tokens", type=number(int, 1), default=512, help="per answer (default: 512)")
    parser.add_argument("--temperature", type=number(float, 0), help="0 is greedy (default: 0, or 1 with --samples)")
    parser.add_argument("--top-k", type=number(int, 1), help="sample from only this many of the likeliest tokens")
    parser.add_argument("--top-p", type=number(float, 0, 1), default=1.0, help="the cutoff for nucleus sampling")
    parser.add_argument("--seed", type=number(int, 0, 2**63 - 1), help="makes sampling repeatable")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.exporting.opening import open_model
    from torchtune_neuron.generation.answering import encode_prompt, stream_answer
    from torchtune_neuron.generation.sampling import Sampling

    if arguments.file and (arguments.prompt is not None or arguments.raw):
        raise UserError(
            "--file takes the place of a prompt, and cannot be combined with one or with --raw. "
            "To continue plain text, give the file a 'text' column."
        )
    if arguments.output and not arguments.file:
        raise UserError("--output is for the answers to --file. Add --file, or remove --output.")
    if arguments.image and arguments.file:
        raise UserError("--image is for a typed question. With --file, give the file an 'image' or 'images' column.")
    if arguments.image and arguments.raw:
        raise UserError("--image needs the chat template, so it cannot be combined with --raw.")
    _check_classify(arguments)
    _resolve_samples(arguments)
    saved = open_model(arguments.model, arguments.base_model)
    sampling = Sampling(**{name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "seed")})
    if arguments.file and arguments.classify:
        from torchtune_neuron.cli.classify import classify_file

        classify_file(saved, arguments)
        return
    if arguments.file:
        from torchtune_neuron.cli.generate_file import answer_file

        answer_file(saved, sampling, arguments)
        return
    if arguments.image:  # so that a bad image is refused before the weights load
        saved = saved.with_vision()
        saved.chat_format.render(_asking(arguments.prompt or "", arguments.image), prompt=True)
    questions = [arguments.prompt] if arguments.prompt is not None else _typed_lines()
    if arguments.classify:
        from torchtune_neuron.cli.classify import classify_questions

        classify_questions(saved, (_asking(question, arguments.image) for question in questions), arguments)
        return
    loaded = saved.load(arguments.device, arguments.dtype)
    messages: list[Message] = []
    for question in questions:
        messages += _asking(question, [] if messages else arguments.image)
        prompt = encode_prompt(loaded, question if arguments.raw else messages, system=arguments.system)
        answer = ""
        for piece in stream_answer(loaded, prompt, arguments.max_new_tokens, sampling, raw=arguments.raw):
            answer += piece
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print()
        messages.append({"role": "assistant", "content": answer})


def _asking(question: str, images: list[str]) -> "list[Message]":
    from torchtune_neuron.data.readers.rows import BadRow
    from torchtune_neuron.data.shapes.prompts import read_prompt

    try:
        return read_prompt(question, images)
    except BadRow as problem:
        raise UserError(f"--image: {str(problem).rstrip('.')}.") from None


def _check_classify(arguments: argparse.Namespace) -> None:
    if arguments.labels and not arguments.classify:
        raise UserError("--labels is for --classify. Add --classify, or remove --labels.")
    defaults = {"raw": False, "samples": 1, "reward": None, "temperature": None, "top_k": None, "top_p": 1}
    given = [name for name, default in defaults.items() if getattr(arguments, name) != default]
    if arguments.classify and given:
        raise UserError(
            f"--classify generates no text, so it has no use for --{given[0].replace('_', '-')}. Remove it."
        )


def _resolve_samples(arguments: argparse.Namespace) -> None:
    """Checks the flags for keeping the best of several answers, and sets the default temperature."""
    picks_the_best = arguments.samples > 1
    if (picks_the_best or arguments.reward) and not arguments.file:
        raise UserError("--samples and --reward are for the answers to --file. Add --file, or remove them.")
    if picks_the_best and not arguments.reward:
        raise UserError("--samples keeps the best answer, so it needs a --reward, such as last_number or FILE.py:NAME.")
    if arguments.temperature is None:
        arguments.temperature = 1.0 if picks_the_best else 0.0
    if picks_the_best and not arguments.temperature:
        raise UserError("At --temperature 0, all --samples would be the same. Raise it, or remove it.")


def _typed_lines() -> Iterator[str]:
    log.info("Type a message. Ctrl-D ends the chat.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
