"""The models of a job: the trained one, with the embedding and head that it needs, and the frozen ones."""

from operator import attrgetter
from pathlib import Path

from torchtune_neuron.checkpoint.adapter import StoredAdapter, stored_vocab_size
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config import Config
from torchtune_neuron.config.method import FrozenModel, Method
from torchtune_neuron.models.published import builder_of
from torchtune_neuron.tokenizers import ChatFormat, Tokenizer, load_tokenizer
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import HubError, UserError
from torchtune_neuron.utils.hub import ModelFiles

_NOISE = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")


def sized_model(name: str, revision: str | None) -> ModelSource:
    """Returns a model to plan for. If the Hub cannot serve its files, a built-in builder supplies the sizes."""
    try:
        return ModelSource(ModelFiles.find(name, revision))
    except HubError:
        if not (builder := builder_of(name)):
            raise
        return ModelSource(None, builder)


def announce_model(config: Config, base: ModelSource) -> None:
    name = config.model if isinstance(config.model, str) and not base.files else base.name
    log.info(f"Model: {name}, {base.architecture.parameters / 1e6:,.1f} million parameters")
    for key in _NOISE:
        if amount := base.architecture.hf_config.get(key):
            log.warning(f"The model's {key} of {amount} is not applied.")


def with_needed_vocabulary(
    base: ModelSource, config: Config, chat_format: ChatFormat, largest_token: int, checkpoint: Path | None
) -> ModelSource:
    """Grows the embedding to the tokenizer's size, if the data, the user or an earlier stage needs the extra tokens.

    It grows only when needed, since an adapter for a grown embedding no longer fits the stored base model.
    """
    tokenizer, files = chat_format.tokenizer, base.files
    size, stored_size = tokenizer.vocab_size, base.original_vocab_size
    if size <= stored_size:
        return base
    tokens = [largest_token, *tokenizer.new_tokens.values()]
    tokens += [tokenizer.whole_tokens.get(text, 0) for text in config.added_tokens]
    if config.lora and config.lora.train_tokens != "auto":
        tokens += [token for text in config.lora.train_tokens for token in tokenizer.encode(text)]
    reference = config.training_method().reference
    earlier = [checkpoint, ModelFiles.find(reference).folder if reference else None]
    has_users_tokenizer = files is None or (config.tokenizer and chat_format.folder.resolve() != files.folder.resolve())
    grew_earlier = (stored_vocab_size(folder) > stored_size for folder in earlier if folder)
    if has_users_tokenizer or max(tokens) >= stored_size or any(grew_earlier):
        log.info(f"The embedding grows from {stored_size:,} to {size:,} tokens, to cover the tokenizer's vocabulary.")
        return base.with_vocabulary(size)
    return base


def with_needed_head(base: ModelSource, method: Method, first_adapter: StoredAdapter | None) -> ModelSource:
    """Returns the model with the method's output head, and with any changes that `lora.init_from` needs."""
    if first_adapter:
        base = first_adapter.fitted(base)
    head = base.architecture.head
    if head.name != method.head and not head.writes_text:
        name = first_adapter.files.name if first_adapter else base.name
        raise UserError(f"{name} is {head.description}. Only the reward_model recipe trains one.")
    return base.with_head(method.head)


def frozen_model(role: str, keys: FrozenModel, config: Config, tokenizer: Tokenizer | None) -> ModelSource:
    """Opens a model that runs beside the trained one, such as a teacher. Without a tokenizer, reads only its sizes."""
    name, revision = attrgetter(*keys)(config)
    if tokenizer is None:
        return sized_model(name, revision)
    files = ModelFiles.find(name, revision)
    if (files.folder / "adapter_config.json").is_file() and not (files.folder / "config.json").is_file():
        raise UserError(
            f"The {role} {files.name} is an adapter. Name its run's final folder, or make one with tune merge."
        )
    model, theirs, size = ModelSource(files), load_tokenizer(files.folder), tokenizer.vocab_size
    probe = [*range(0, size, max(1, size // 2000)), *tokenizer.whole_tokens.values()]
    if theirs.vocab_size != size or any(tokenizer.decode([token]) != theirs.decode([token]) for token in probe):
        raise UserError(
            f"The {role} {model.name} has a different vocabulary ({theirs.vocab_size:,} tokens) from the trained model "
            f"({size:,}), so their predictions cannot be compared. Choose one with the same tokenizer."
        )
    return model
