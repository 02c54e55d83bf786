"""Ask a model a question, chat with it, or have it answer a file of prompts."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torchtune_neuron.cli.arguments import add_model, number
from torchtune_neuron.cli.data_files import open_output, read_dataset, require_free
from torchtune_neuron.utils.console import log, progress
from torchtune_neuron.utils.errors import UserError, printable
from torchtune_neuron.utils.files import json_line

if TYPE_CHECKING:
    from torchtune_neuron.generation.loading import SavedModel
    from torchtune_neuron.generation.sampling import Sampling

_ROWS_AT_ONCE = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("prompt", nargs="?", help="the question; leave it out to chat, one typed line per turn")
    parser.add_argument("--file", nargs="+", help="a dataset of prompts, and any key=value for reading it")
    parser.add_argument("--output", help="the file for the answers to --file (default: standard output)")
    parser.add_argument("--system", help="a system prompt (default: the one that the model was trained with)")
    parser.add_argument("--raw", action="store_true", help="continue the text, without a chat template")
    parser.add_argument("--max-new-tokens", type=number(int, 1), default=512, help="per answer (default: 512)")
    parser.add_argument("--temperature", type=number(float, 0), default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top-k", type=number(int, 1), help="sample from only this many of the likeliest tokens")
    parser.add_argument("--top-p", type=number(float, 0, 1), default=1.0, help="the cutoff for nucleus sampling")
    parser.add_argument("--seed", type=number(int, 0, 2**63 - 1), help="makes sampling repeatable")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.generation.answering import encode_prompt, stream_answer
    from torchtune_neuron.generation.loading import SavedModel
    from torchtune_neuron.generation.sampling import Sampling

    if arguments.file and (arguments.prompt is not None or arguments.raw):
        raise UserError(
            "--file takes the place of a prompt, and cannot be combined with one or with --raw. "
            "To continue plain text, give the file a 'text' column."
        )
    if arguments.output and not arguments.file:
        raise UserError("--output is for the answers to --file. Add --file, or remove --output.")
    saved = SavedModel(arguments.model)
    sampling = Sampling(**{name: getattr(arguments, name) for name in ("temperature", "top_k", "top_p", "seed")})
    if arguments.file:
        _answer_file(saved, sampling, arguments)
        return
    loaded = saved.load(arguments.device, arguments.dtype)
    messages = []
    for question in [arguments.prompt] if arguments.prompt is not None else _typed_lines():
        messages.append({"role": "user", "content": question})
        prompt = encode_prompt(loaded, question if arguments.raw else messages, system=arguments.system)
        answer = ""
        for piece in stream_answer(loaded, prompt, arguments.max_new_tokens, sampling):
            answer += piece
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print()
        messages.append({"role": "assistant", "content": answer})


def _answer_file(saved: "SavedModel", sampling: "Sampling", arguments: argparse.Namespace) -> None:
    """Writes one line per row, in order. A row without a usable prompt gets a warning and a null answer."""
    from torchtune_neuron.generation.answering import complete, text_of

    system = [] if arguments.system is None else [f"dataset.system_prompt={json.dumps(arguments.system)}"]
    dataset = read_dataset("generate", saved, saved, ["max_lost_share=1", *arguments.file, *system])
    if len(dataset.parts) > 1:
        raise UserError("--file takes one dataset, so that `row` is clear. A folder or a glob counts as one.")
    is_file = arguments.output not in (None, "-")
    if is_file:
        require_free("--output", Path(arguments.output), [dataset], [saved])
    saved.cover(dataset.largest_token)
    loaded, report = saved.load(arguments.device, arguments.dtype), dataset.parts[0].store.report
    rows = range(report.first_row, report.first_row + report.rows)
    index_of = {row: index for index, row in enumerate(dataset.rows.tolist())}
    with (
        open_output(arguments.output if is_file else None) as output,
        progress(total=len(dataset), desc="Answering", unit=" rows") as bar,
    ):
        for window in (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)):
            prompts = {row: dataset[index_of[row]].sequences[0].inputs for row in window if row in index_of}
            limits = [arguments.max_new_tokens] * len(prompts)
            token_ids = [prompt.tolist() for prompt in prompts.values()]
            found = dict(zip(prompts, complete(loaded, token_ids, limits, sampling, bar.update), strict=True))
            for row in window:
                answer, ending = (
                    (text_of(loaded, found[row].tokens), found[row].ending) if row in found else (None, None)
                )
                output.write(json_line({"row": row, "answer": answer, "stop_reason": ending}))
            output.flush()


def _typed_lines() -> Iterator[str]:
    log.info("Type a message. Ctrl-D ends the chat.")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
