"""A job's prompt format. It is inherited from the previous stage of training, unless the config or data changes it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtune_neuron.checkpoint.adapter import StoredAdapter
from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config.schema import Config, as_list, vision_of
from torchtune_neuron.data.dataset import Data
from torchtune_neuron.data.encoding.report import MAX_TOOLS_RECORDED
from torchtune_neuron.data.shared_defaults import shared_row_options
from torchtune_neuron.job.trained_labels import trained_labels
from torchtune_neuron.tokenizers import ChatFormat, load_tokenizer
from torchtune_neuron.tokenizers.loading import tokenizer_folder
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.hub import ModelFiles
from torchtune_neuron.utils.redaction import secret_in


def starting_format(
    config: Config, base: ModelSource, first_adapter: StoredAdapter | None
) -> tuple[ChatFormat, Prompting]:
    """Returns the chat format as it is before the data is read, and its record."""
    tokenizer = load_tokenizer(_tokenizer_path(config, base, first_adapter))
    tokenizer.add_tokens(config.added_tokens, special=False)
    models = [model.files.folder for model in (first_adapter, base) if model and model.files]
    prompting = _inherited_prompting(config, [tokenizer_folder(tokenizer.file), *models])
    chat_format = prompting.chat_format(tokenizer, config.chat_template).with_images_of(
        [*models, tokenizer_folder(tokenizer.file)], vision_of(config).max_tokens
    )
    padding = base.architecture.hf_config.get("pad_token_id")  # the pad token that transformers will use
    return chat_format.with_padding(padding), replace(prompting, chat_template_date=chat_format.date.date().isoformat())


def _tokenizer_path(config: Config, base: ModelSource, first_adapter: StoredAdapter | None) -> Path:
    if config.tokenizer:
        path = Path(config.tokenizer).expanduser()
        return path if path.exists() else ModelFiles.find(config.tokenizer).folder
    if first_adapter and first_adapter.has_tokenizer:
        return first_adapter.files.folder
    if base.files:
        return base.files.folder
    raise UserError("A model trained from scratch needs tokenizer=, a folder, a file or a Hub id.")


def _inherited_prompting(config: Config, folders: list[Path]) -> Prompting:
    """Returns the first prompt format recorded in `folders`. The config's own template settings take precedence."""
    earlier = next(filter(None, map(Prompting.read, folders)), Prompting())
    return Prompting(
        system_prompt=earlier.system_prompt or None,
        chat_template_kwargs=earlier.chat_template_kwargs | config.chat_template_kwargs,
        chat_template_date=config.chat_template_date or earlier.chat_template_date,
        longest_sequence=earlier.longest_sequence,
        tools=earlier.tools,
        labels=earlier.labels,
    )


def trained_prompting(start: Prompting, config: Config, data: Data | None, longest_sequence: int) -> Prompting:
    """Returns the record of the prompt format to save with the trained model."""
    prompting = replace(start, longest_sequence=max(longest_sequence, start.longest_sequence or 0), labels=[])
    if data:
        prompting = replace(
            prompting,
            system_prompt=data.chat_format.system_prompt,
            replaces_system_prompt=data.replaces_system_prompt,
            chat_template_kwargs=data.chat_format.variables,
            context_is_for_rewards=data.train.kind.for_rewards,
            tools=_recorded_tools(data, start.tools),
            labels=trained_labels(data, start),
            **shared_row_options(as_list(config.dataset)),
        )
    _refuse_secrets("The system prompt", prompting.system_prompt)
    _refuse_secrets("chat_template_kwargs", prompting.chat_template_kwargs)
    _refuse_secrets("dataset.format", prompting.format)
    if start.system_prompt and prompting.system_prompt == start.system_prompt:
        log.info("Chats without a system prompt get the model's. To train without it, set dataset.system_prompt=''.")
    return prompting


def _recorded_tools(data: Data, earlier: list[Any]) -> list[Any]:
    """Returns the tools of this stage and of earlier ones. Data with very many teaches no tool in particular."""
    tools = [tool for part in data.train.parts for tool in part.store.report.tools]
    for candidates in ([*tools, *earlier], tools):
        distinct = {json.dumps(tool, ensure_ascii=False): tool for tool in candidates}
        if len(distinct) <= MAX_TOOLS_RECORDED:
            return [tool for text, tool in distinct.items() if not secret_in(text)]
    return earlier


def _refuse_secrets(name: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_secrets(name, item)
    elif isinstance(value, str) and (secret := secret_in(value)):
        raise UserError(f"{name} is saved with the model, for anyone to read, and {secret}. Remove the secret.")
