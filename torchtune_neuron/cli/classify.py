"""`tune generate --classify`: the probability of each label, for a typed question or for every row of a file."""

import argparse
from collections.abc import Iterable
from itertools import islice
from typing import Any

from torchtune_neuron.cli.data_files import open_output
from torchtune_neuron.cli.generate_file import PromptFile
from torchtune_neuron.data.asked_rows import renamed
from torchtune_neuron.data.encoding.label_tokens import LabelTokens
from torchtune_neuron.generation.answering import Prompt, encode_prompt
from torchtune_neuron.generation.classifying import classify, label_tokens, ranked, require_room
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.tokenizers.template import Message
from torchtune_neuron.utils.console import log, progress
from torchtune_neuron.utils.errors import UserError, printable
from torchtune_neuron.utils.files import json_line

_ROWS_AT_ONCE = 1024
_NO_ANSWER = dict.fromkeys(("answer", "probability", "probabilities", "stop_reason"))


def classify_questions(saved: SavedModel, chats: Iterable[list[Message]], arguments: argparse.Namespace) -> None:
    """Prints each chat's labels, with the likeliest first."""
    labels = _labels(saved, arguments)
    loaded = saved.load(arguments.device, arguments.dtype)
    for chat in chats:
        (probabilities,) = classify(loaded, [encode_prompt(loaded, chat, system=arguments.system)], labels)
        for label, probability in ranked(labels, probabilities).items():
            print(f"{probability:.4f}  {printable(label, one_line=True)}", flush=True)


def classify_file(saved: SavedModel, arguments: argparse.Namespace) -> None:
    """Writes one line per row, in order. A row without a usable prompt gets a warning and a null answer."""
    file = PromptFile(saved, arguments)
    labels, rows = _labels(saved, arguments), file.rows()
    prompts = (Prompt(each.inputs.tolist(), each.images) for each in map(file.prompt_of, file.index_of))
    for number, prompt in zip(file.index_of, prompts, strict=True):
        try:
            labels.after(prompt.ids)
        except UserError as error:
            raise UserError(f"Row {number}: {error} To name its column, add dataset.columns.prompt=NAME.") from None
    loaded = saved.for_data(file.dataset).load(arguments.device, arguments.dtype)
    with open_output(file.output) as output, progress(total=len(file.dataset), desc="Classifying", unit=" rows") as bar:
        while window := list(islice(rows, _ROWS_AT_ONCE)):
            usable = {}
            for number in (row.number for row in window if row.number in file.index_of):
                sequence = file.prompt_of(number)
                try:
                    require_room(loaded, prompt := Prompt(sequence.inputs.tolist(), sequence.images), labels)
                    usable[number] = prompt
                except UserError as error:
                    log.warning(f"Row {number} gets no label. {error}")
            found = dict(zip(usable, classify(loaded, usable.values(), labels, bar.update), strict=True))
            for row in window:
                columns = _columns(ranked(labels, found[row.number])) if row.number in found else _NO_ANSWER
                output.write(json_line({"row": row.number} | renamed(row.kept, tuple(_NO_ANSWER)) | columns))
            output.flush()


def _labels(saved: SavedModel, arguments: argparse.Namespace) -> LabelTokens:
    labels = label_tokens(saved.chat_format, saved.labels, arguments.labels, "--labels A B ...")
    saved.cover(labels.largest_token)
    return labels


def _columns(probabilities: dict[str, float]) -> dict[str, Any]:
    label, probability = next(iter(probabilities.items()))
    return {"answer": label, "probability": probability, "probabilities": probabilities, "stop_reason": "stop"}
