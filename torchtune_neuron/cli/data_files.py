"""The data that `tune eval` and `tune generate` read, and the file of answers that they write."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import atomic_file

if TYPE_CHECKING:
    from torchtune_neuron.data.dataset import Dataset
    from torchtune_neuron.generation.loading import SavedModel


def as_override(word: str) -> str:
    return word if "=" in word and not os.path.exists(word) else f"dataset={word}"


def require_free(flag: str, answers: Path, datasets: "Iterable[Dataset]", models: "Iterable[SavedModel]") -> None:
    """Refuses an answers file that is also an input, or that cannot be written. Its content stays as it is."""
    read = [file for dataset in datasets for part in dataset.parts for file in part.files]
    read += [file for each in models for file in each.files.folder.iterdir() if file.suffix != ".jsonl"]
    if answers.exists() and any(file.exists() and answers.samefile(file) for file in read):
        raise UserError(f"{flag} {answers} is a file that this command reads, and would be overwritten.")
    if answers.is_dir():
        raise UserError(f"{flag} {answers} is a folder. Name a file.")
    if answers.exists() and not os.access(answers, os.W_OK):
        raise UserError(f"Cannot write to {flag} {answers}: Permission denied.")
    if not answers.exists() or answers.is_file():
        try:
            tempfile.TemporaryFile(dir=answers.resolve().parent).close()
        except OSError as error:
            raise UserError(f"Cannot write to {flag} {answers}: {error.strerror}.") from None


@contextmanager
def open_output(name: str | None) -> Iterator[TextIO]:
    """Standard output, or a file that takes the place of an earlier one only once it is whole."""
    if name is None:
        yield sys.stdout
        return
    try:
        with atomic_file(Path(name)) as partial, partial.open("w", encoding="utf-8") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot write {name}: {error.strerror}.") from None


def read_dataset(command: str, model: "SavedModel", finetuned: "SavedModel", words: list[str]) -> "Dataset":
    """Reads data as the run read its own, unless `words` say otherwise."""
    from torchtune_neuron.config import Config, load_config
    from torchtune_neuron.evaluation.held_out import read_like, require_data_keys

    # A dataset's options go after it.
    overrides = sorted(map(as_override, words), key=lambda each: not each.startswith("dataset="))
    require_data_keys([override.partition("=")[0] for override in overrides], f"tune {command}")
    config = load_config(Config, None, ["model=unused", *overrides])
    if command != "generate":
        return read_like(finetuned, config, model)
    is_as_grpo = model.prompting and model.prompting.context_is_for_rewards
    return read_like(finetuned, config, model, "prompts" if is_as_grpo else "questions")
