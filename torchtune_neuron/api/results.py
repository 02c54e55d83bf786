"""`evaluate` and `export`: what `tune eval` and `tune export` do, from Python."""

import os
from pathlib import Path
from typing import Any

from torchtune_neuron.api.finetuning import names_of_code
from torchtune_neuron.api.text_model import saved_model
from torchtune_neuron.config import GRPOConfig
from torchtune_neuron.config.loading import python_values, read_config
from torchtune_neuron.config.typed import Count, Natural, structure
from torchtune_neuron.data.in_memory import with_rows_in_files
from torchtune_neuron.evaluation.evaluator import Evaluator
from torchtune_neuron.evaluation.exam import Options
from torchtune_neuron.evaluation.held_out import require_data_keys
from torchtune_neuron.evaluation.lineup import Lineup
from torchtune_neuron.exporting.exports import export_model
from torchtune_neuron.utils.console import showing_log
from torchtune_neuron.utils.errors import UserError


def evaluate(
    model: str | os.PathLike[str],
    dataset: Any,
    *,
    reward: Any = None,
    generate: bool = True,
    limit: int | None = None,
    thought_tokens: int = Options.thought_tokens,
    device: str = "auto",
    dtype: str = "auto",
    base_model: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Scores a model on held-out data, read like its training data. The result has the keys of `tune eval --json`.

    `reward` is a function, a name as in `grpo.rewards`, or a list of those. The default is a GRPO run's own rewards,
    and False turns those off.
    """
    require_data_keys(settings.keys() - {"grpo"}, "evaluate")
    if not isinstance(grpo := settings.pop("grpo", None) or {}, dict):
        raise UserError(f"grpo must be a dict, such as {{'group_size': 4}}, not {grpo!r}.")
    grpo = grpo | ({"rewards": reward} if reward else {})
    given = {"dataset": with_rows_in_files(dataset, "dataset"), **settings}
    given |= {"grpo": grpo | names_of_code(grpo)} if grpo else {}
    with showing_log():
        lineup = Lineup({"model": saved_model(model, base_model, "evaluate")})
        options = Options(
            device=device,
            dtype=dtype,
            limit=structure(limit, Count | None, "limit"),
            thought_tokens=structure(thought_tokens, Natural, "thought_tokens"),
            generates=structure(generate, bool, "generate"),
            uses_rewards=reward is not False,
        )
        asked = read_config(GRPOConfig, None, [], values=python_values(given))[0]
        return Evaluator(lineup, {"dataset": asked}, options).score("model")[0]["dataset"].summary()


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    format: str = "gguf",
    measure: bool = True,
    draft_head: bool = True,
    base_model: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes a model as a GGUF file, with a Modelfile for Ollama beside it, or as a w4a16 folder. Returns its path."""
    with showing_log():
        saved, path = saved_model(model, base_model, "export"), Path(output).expanduser()
        export_model(saved, path, format, quantize, measures=measure, with_draft_head=draft_head)
    return path
