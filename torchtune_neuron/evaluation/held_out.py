"""Reads a dataset for a saved model in the same way that the model's run read its training data."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.config import Config
from torchtune_neuron.config.row_kinds import Rows
from torchtune_neuron.config.schema import DatasetSection, as_list, vision_of
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.preparing import prepare_data
from torchtune_neuron.data.readers.sources import open_source
from torchtune_neuron.data.shapes.shape_reader import ShapeReader
from torchtune_neuron.evaluation.coverage import require_enough_rows
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

# Every top-level key that an error about the data can suggest must be here.
_DATA_KEYS = (
    "dataset", "max_seq_len", "on_bad_row", "max_lost_share", "chat_template", "chat_template_kwargs", "vision",
)  # fmt: skip
# Setting an option also keeps these options of the run from being applied, since they would conflict with it.
_CONFLICTS = {"format": ("columns", "prompt_style"), "columns": ("format",), "prompt_style": ("format",)}


def require_data_keys(keys: Collection[str], command: str) -> None:
    if unused := [key for key in keys if key.partition(".")[0] not in _DATA_KEYS]:
        raise UserError(f"{command} does not use '{unused[0]}'. It takes {', '.join(_DATA_KEYS)}.")


def apply_template_keys(model: SavedModel, config: Config) -> None:
    """Makes `model` use the config's `chat_template`, `chat_template_kwargs` and `vision.max_tokens`, if set."""
    if (vision := vision_of(config)).train_tower:
        raise UserError("vision.train_tower is for training. Remove it.")
    if config.chat_template:
        log.warning(
            f"The model is prompted with chat_template={config.chat_template}. "
            "It may answer badly if it was trained with another template."
        )
    if config.chat_template or vision.max_tokens:
        model.chat_format = model.new_chat_format(config.chat_template, vision.max_tokens)
    if config.chat_template_kwargs:
        chat_format = model.chat_format
        model.chat_format = chat_format.with_defaults(chat_format.system_prompt, config.chat_template_kwargs)


def read_like(finetuned: SavedModel, config: Config, model: SavedModel, rows: Rows = "chats") -> Dataset:
    """Tokenizes the config's dataset for `model`. Options that the config does not set come from `finetuned`'s run.

    A model that this package trained gets its own system prompt, and any other model gets that of `finetuned`.
    """
    prompting = model.prompting or finetuned.prompting or Prompting()
    sections = as_list(config.dataset)
    unmapped = [(section.columns, section.format) for section in sections]
    for section, written in zip(sections, as_list(config.asked["dataset"]), strict=True):
        given, options = set(written) if isinstance(written, dict) else set(), finetuned.dataset_options
        if section.columns and not any(section.columns.values()):  # these only name columns to ignore
            given.discard("columns")
            options["columns"] = options.get("columns", {}) | section.columns
        if prompting.replaces_system_prompt:
            options["system_prompt"] = prompting.system_prompt or ""
        for name, value in options.items():
            if not given & {name, *_CONFLICTS.get(name, ())}:
                setattr(section, name, value)
    variables = {**prompting.chat_template_kwargs, **config.chat_template_kwargs}
    chat_format = model.chat_format.with_defaults(prompting.system_prompt, variables)
    if rows == "scored pairs":
        chat_format = chat_format.with_padding(model.base.architecture.hf_config.get("pad_token_id"))
    max_seq_len = config.max_seq_len or model.base.architecture.max_seq_len
    hides_context = prompting.context_is_for_rewards
    read = partial(prepare_data, config, chat_format, max_seq_len, rows, to_score=True, hides_context=hides_context)
    try:
        dataset = read().train
    except UserError:
        foreign = [
            (section, own)
            for section, own in zip(sections, unmapped, strict=True)
            if not (any(own[0].values()) or own[1]) and _has_other_columns(section, chat_format)
        ]
        if not foreign:
            raise
        for section, own in foreign:
            log.info(f"{section.source} has none of the columns that the run mapped, so it is read by its own names.")
            section.columns, section.format = own
        dataset = read().train
    if not dataset.kind.only_prompts:
        require_enough_rows(dataset, config)
    return dataset


def _has_other_columns(section: DatasetSection, chat_format: ChatFormat) -> bool:
    """Whether the first row forms a known shape by its own names, and has no column that the section maps."""
    if not (section.format or any(section.columns.values())):
        return False
    plain = ShapeReader(replace(section, columns={}, format=None))
    try:
        source = open_source(section, chat_format.tokenizer, held_out=True, to_score=True)
        _, first = next(source.rows(plain.is_header, lambda reason, place: None))
    except (UserError, StopIteration):
        return False
    names = list(first.values) if isinstance(first.values, dict) else []
    return plain.is_header(names) and not any(map(ShapeReader(section).maps, names))
