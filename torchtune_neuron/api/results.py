"""`evaluate` and `export`: what `tune eval` and `tune export` do, from Python."""

import os
from pathlib import Path
from typing import Any

from torchtune_neuron.config import Config
from torchtune_neuron.config.loading import config_from_python
from torchtune_neuron.config.typed import Count, Natural, structure
from torchtune_neuron.data.in_memory import with_rows_in_files
from torchtune_neuron.evaluation import scoring
from torchtune_neuron.evaluation.held_out import read_like, require_data_keys
from torchtune_neuron.exporting.gguf_file import export_gguf
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.utils.console import showing_log


def evaluate(
    model: str | os.PathLike[str],
    dataset: Any,
    *,
    limit: int | None = None,
    thought_tokens: int = scoring.THOUGHT_TOKENS,
    device: str = "auto",
    dtype: str = "auto",
    **settings: Any,
) -> dict[str, Any]:
    """Scores a model on held-out data, which is read as its run read its own. The keys are `tune eval --json`'s."""
    require_data_keys(settings, "evaluate")
    given = {"model": "unused", "dataset": with_rows_in_files(dataset, "dataset"), **settings}
    with showing_log():
        saved = SavedModel(os.fspath(model))
        held_out = read_like(saved, config_from_python(Config, None, given), saved)
        saved.cover(held_out.largest_token)
        most = structure(limit, Count | None, "limit")
        room = structure(thought_tokens, Natural, "thought_tokens")
        return scoring.evaluate(saved.load(device, dtype), held_out, limit=most, thought_tokens=room).summary()


def export(model: str | os.PathLike[str], output: str | os.PathLike[str], *, quantize: str = "q8_0") -> Path:
    """Writes a model as a GGUF file, with a Modelfile for Ollama beside it, and returns the file."""
    with showing_log():
        export_gguf(SavedModel(os.fspath(model)), file := Path(output).expanduser(), quantize)
    return file
