"""`evaluate` and `export`: what `tune eval` and `tune export` do, from Python."""

import os
from pathlib import Path
from typing import Any

from torchtune_neuron.api.text_model import saved_model
from torchtune_neuron.config import Config
from torchtune_neuron.config.loading import config_from_python
from torchtune_neuron.config.typed import Count, Natural, structure
from torchtune_neuron.data.in_memory import with_rows_in_files
from torchtune_neuron.evaluation import scoring
from torchtune_neuron.evaluation.held_out import apply_template_keys, read_like, require_data_keys
from torchtune_neuron.exporting.gguf_file import export_gguf
from torchtune_neuron.utils.console import showing_log


def evaluate(
    model: str | os.PathLike[str],
    dataset: Any,
    *,
    limit: int | None = None,
    thought_tokens: int = scoring.THOUGHT_TOKENS,
    device: str = "auto",
    dtype: str = "auto",
    base_model: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Scores a model on held-out data, read like its training data. The result has the keys of `tune eval --json`."""
    require_data_keys(settings, "evaluate")
    given = {"model": "unused", "dataset": with_rows_in_files(dataset, "dataset"), **settings}
    with showing_log():
        saved = saved_model(model, base_model, "evaluate")
        config = config_from_python(Config, None, given)
        apply_template_keys(saved, config)
        held_out = read_like(saved, config, saved)
        saved = saved.for_data(held_out)
        limit = structure(limit, Count | None, "limit")
        thought_tokens = structure(thought_tokens, Natural, "thought_tokens")
        return scoring.evaluate(
            saved.load(device, dtype), held_out, limit=limit, thought_tokens=thought_tokens
        ).summary()


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    quantize: str = "q8_0",
    base_model: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes a model as a GGUF file, with a Modelfile for Ollama beside it. Returns the GGUF file's path."""
    with showing_log():
        export_gguf(saved_model(model, base_model, "export"), file := Path(output).expanduser(), quantize)
    return file
