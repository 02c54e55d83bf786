"""Reads data for a saved model in the way that its run read the training data."""

from collections.abc import Collection

from torchtune_neuron.config import Config
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.data.dataset import Dataset, prepare_data
from torchtune_neuron.data.encoding import Pairs
from torchtune_neuron.errors import UserError
from torchtune_neuron.generation.loading import SavedModel

_DATA_KEYS = ("dataset", "max_seq_len", "on_bad_row", "max_lost_share")
_RIVALS = {"format": ("columns", "prompt_style"), "columns": ("format",), "prompt_style": ("format",)}


def require_data_keys(keys: Collection[str], command: str) -> None:
    if unused := [key for key in keys if key.partition(".")[0] not in _DATA_KEYS]:
        raise UserError(f"{command} does not use '{unused[0]}'. It takes {', '.join(_DATA_KEYS)}.")


def read_like(finetuned: SavedModel, config: Config, model: SavedModel, kind: Pairs = "chosen only") -> Dataset:
    """The config's dataset, tokenized for `model`, with those options of `finetuned` that the config does not set."""
    for section, asked in zip(as_list(config.dataset), as_list(config.asked["dataset"]), strict=True):
        given = asked.keys() if isinstance(asked, dict) else set()
        for name, value in finetuned.dataset_options.items():
            if not given & {name, *_RIVALS.get(name, ())}:
                setattr(section, name, value)
    max_seq_len = config.max_seq_len or model.base.architecture.max_seq_len
    return prepare_data(config, model.chat_format, max_seq_len, kind).train
