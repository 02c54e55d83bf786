"""Reads data for a saved model in the way that its run read the training data."""

from collections.abc import Collection

from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.config import Config
from torchtune_neuron.config.row_kinds import Rows
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.preparing import prepare_data
from torchtune_neuron.evaluation.coverage import require_enough_rows
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.utils.errors import UserError

_DATA_KEYS = ("dataset", "max_seq_len", "on_bad_row", "max_lost_share")
_RIVALS = {"format": ("columns", "prompt_style"), "columns": ("format",), "prompt_style": ("format",)}


def require_data_keys(keys: Collection[str], command: str) -> None:
    if unused := [key for key in keys if key.partition(".")[0] not in _DATA_KEYS]:
        raise UserError(f"{command} does not use '{unused[0]}'. It takes {', '.join(_DATA_KEYS)}.")


def read_like(finetuned: SavedModel, config: Config, model: SavedModel, rows: Rows = "chats") -> Dataset:
    """The config's dataset, tokenized for `model`, with those options of `finetuned` that the config does not set.

    A model that was trained here is asked with its own system prompt, and any other with that of `finetuned`.
    """
    asking = model.prompting or finetuned.prompting or Prompting()
    for section, asked in zip(as_list(config.dataset), as_list(config.asked["dataset"]), strict=True):
        given, options = set(asked) if isinstance(asked, dict) else set(), finetuned.dataset_options
        if section.columns and not any(section.columns.values()):  # these only name columns to ignore
            given.discard("columns")
            options["columns"] = options.get("columns", {}) | section.columns
        if asking.replaces_system_prompt:
            options["system_prompt"] = asking.system_prompt or ""
        for name, value in options.items():
            if not given & {name, *_RIVALS.get(name, ())}:
                setattr(section, name, value)
    chat_format = model.chat_format.with_defaults(asking.system_prompt, asking.chat_template_kwargs)
    max_seq_len = config.max_seq_len or model.base.architecture.max_seq_len
    dataset = prepare_data(config, chat_format, max_seq_len, rows, to_score=True).train
    if not dataset.kind.only_prompts:
        require_enough_rows(dataset, config)
    return dataset
