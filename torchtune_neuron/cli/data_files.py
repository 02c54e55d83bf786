"""The data that `tune eval` and `tune generate` read, and the file of answers that they write."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torchtune_neuron.errors import UserError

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
    try:
        answers.open("a").close()
    except OSError as error:
        raise UserError(f"Cannot write to {flag} {answers}: {error.strerror}.") from None


def read_dataset(command: str, model: "SavedModel", finetuned: "SavedModel", words: list[str]) -> "Dataset":
    """Reads data as the run read its own, unless `words` say otherwise."""
    from torchtune_neuron.config import Config, load_config
    from torchtune_neuron.evaluation.held_out import read_like, require_data_keys

    # A dataset's options go after it.
    overrides = sorted(map(as_override, words), key=lambda each: not each.startswith("dataset="))
    require_data_keys([override.partition("=")[0] for override in overrides], f"tune {command}")
    config = load_config(Config, None, ["model=unused", *overrides])
    return read_like(finetuned, config, model, "prompts" if command == "generate" else "chosen only")
