"""The Job: all that decides a run's result, as far as it is known without weights or a device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torchtune_neuron.checkpoint.adapter import StoredAdapter, stored_vocab_size
from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config import Config
from torchtune_neuron.config.component import Component
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.method import FrozenModel, Method
from torchtune_neuron.config.row_kinds import ROW_KINDS, Rows
from torchtune_neuron.config.schema import OptimizerSection, as_list, uses_muon
from torchtune_neuron.config.typed import set_key
from torchtune_neuron.data.batches import Batches
from torchtune_neuron.data.dataset import Data, is_streamed
from torchtune_neuron.data.preparing import prepare_data
from torchtune_neuron.data.steps import StoredBatches
from torchtune_neuron.data.streamed_steps import StreamedBatches, check_streaming
from torchtune_neuron.job.defaults import default_batch_size, default_lr, highest_default_lr
from torchtune_neuron.job.lora import asked_lora_spec
from torchtune_neuron.job.prompting import starting_prompting, trained_prompting
from torchtune_neuron.job.selection import Selection
from torchtune_neuron.models.published import builder_of
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.tokenizers import ChatFormat, load_tokenizer
from torchtune_neuron.tokenizers.loading import tokenizer_folder
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import HubError, UserError
from torchtune_neuron.utils.host_group import HostGroup
from torchtune_neuron.utils.hub import ModelFiles

_LONGEST_UNSEEN_SAMPLE = 2048  # the default `max_seq_len` where there is no data to plan by
_UNSEEN_BATCH = 32
_NOISE = ("attention_dropout", "resid_pdrop", "embd_pdrop", "router_jitter_noise")


@dataclass(frozen=True, kw_only=True)
class Job:
    config: Config  # a private copy, with no `auto` left in a key that decides the result
    method: Method
    regime: Literal["full", "lora", "scratch"]
    base: ModelSource
    frozen_models: Mapping[str, ModelSource]
    chat_format: ChatFormat
    prompting: Prompting  # the record of it, which goes with every model that the job writes
    first_adapter: StoredAdapter | None  # that of `lora.init_from`
    lora_spec: LoRASpec | None
    selection: Selection
    special_tokens: tuple[int, ...]  # the special and added ones that the data uses
    end_tokens: tuple[int, ...]  # that it ends answers with
    lr_is_provisional: bool  # a default above the method's usual rate, until `settle_lr` has seen the weights


class Prepared(NamedTuple):
    job: Job
    data: Data
    batches: Batches


def prepare(
    config: Config, auto_dtype: str = "fp32", *, checkpoint: Path | None = None, rows: Rows | None = None
) -> Prepared:
    """Reads the model's small files and tokenizes the data. `config` is left as it is."""
    draft = _Draft(config, auto_dtype)
    config = draft.config
    config.max_seq_len = _max_seq_len(config, draft.base)
    rows = rows or draft.method.rows
    check_streaming(config, ROW_KINDS[rows])
    data = prepare_data(config, draft.chat_format, config.max_seq_len, rows)
    chat_format = draft.chat_format = data.chat_format
    draft.prompting = trained_prompting(draft.prompting, config, data, _longest_sequence(config, draft.method, data))
    for key, revisions in data.revisions.items():
        for section, revision in zip(as_list(getattr(config, key)), revisions, strict=False):
            section.revision = revision
    if data.has_chats:
        log.info(f"Chat template: {chat_format.description}")
    draft.choose_batch_size(sum(sizes) if all(sizes := [part.size for part in data.train.parts]) else None)
    largest = max(each.largest_token for each in (data.train, data.validation) if each)
    end_tokens = data.tokens_in_reports("end_tokens")
    if draft.method.generation:  # its answers are sampled, and end where the sampler stops
        end_tokens = chat_format.end_tokens if data.has_chats else as_list(chat_format.tokenizer.named_id("eos_token"))
    job = draft.finish(data.tokens_in_reports("whole_tokens"), end_tokens, largest, checkpoint)
    if is_streamed(config):
        vocab_size = job.base.architecture.vocab_size
        batches = StreamedBatches(data.train, config, chat_format, vocab_size, held_out=data.validation)
        return Prepared(job, data, batches)
    return Prepared(job, data, StoredBatches(data.train, job.config))


def job_without_data(config: Config, auto_dtype: str) -> Job:
    """The job of a loop that brings its own samples. They are taken to be chats."""
    draft = _Draft(config, auto_dtype)
    asked, tokenizer = draft.config.max_seq_len, draft.chat_format.tokenizer
    draft.config.max_seq_len = min(_max_seq_len(draft.config, draft.base), asked or _LONGEST_UNSEEN_SAMPLE)
    draft.config.global_batch_size = None if config.global_batch_tokens else config.global_batch_size or _UNSEEN_BATCH
    chat = draft.chat_format.render([{"role": role, "content": "Hello"} for role in ("user", "assistant")])
    used = sorted(set(tokenizer.encode(chat)) & set(tokenizer.whole_tokens.values()))
    draft.prompting = trained_prompting(draft.prompting, draft.config, None, draft.config.max_seq_len)
    return draft.finish(used, draft.chat_format.end_tokens, max(used, default=0), None)


def job_from_sizes(config: Config, auto_dtype: str) -> Job:
    """A job that can only be planned: it has no tokenizer or data, and a builder may stand for its model."""
    draft = _Draft(config, auto_dtype, only_sizes=True)
    draft.config.max_seq_len = config.max_seq_len or min(draft.base.architecture.max_seq_len, _LONGEST_UNSEEN_SAMPLE)
    draft.choose_batch_size(None)
    return draft.finish([], [], 0, None)


def settle_lr(job: Job, group: HostGroup) -> None:
    """Lowers a provisional rate to what the model's weights bear. This fetches them."""
    if not job.lr_is_provisional:
        return
    size = group.on_main(job.base.weight_size)
    highest = highest_default_lr(job.method, job.regime, size)
    if highest < attrgetter("optimizer.lr")(job.config):
        set_key(job.config, "optimizer.lr", highest)
        log.info(f"Default optimizer.lr={highest:g}, lowered for weights as small as {size:.2g}")


def _sized_model(name: str, revision: str | None) -> ModelSource:
    try:
        return ModelSource(ModelFiles.find(name, revision))
    except HubError:
        if not (builder := builder_of(name)):
            raise
        return ModelSource(None, builder)


class _Draft:
    """A job before its data is known. Only this file writes into the job's copy of the config."""

    def __init__(self, asked: Config, auto_dtype: str, *, only_sizes: bool = False) -> None:
        self._only_sizes, name = only_sizes, asked.model if isinstance(asked.model, str) else None
        self.base = base = _sized_model(name, asked.model_revision) if only_sizes and name else ModelSource.of(asked)
        self.config = config = with_profiles(asked, base.architecture.parameters)
        self.method = config.training_method()
        self.regime: Any = "lora" if config.lora else "full" if base.files or name else "scratch"
        shown = name if name and not base.files else base.name
        log.info(f"Model: {shown}, {base.architecture.parameters / 1e6:,.1f} million parameters")
        for key in _NOISE:
            if amount := base.architecture.hf_config.get(key):
                log.warning(f"The model's {key} of {amount} is not applied.")
        init_from = config.lora and config.lora.init_from
        self.first_adapter = StoredAdapter(ModelFiles.find(init_from)) if init_from else None
        self.prompting = Prompting()
        self.chat_format: Any = None if only_sizes else self._chat_format()

        config.model_revision = base.files.revision if base.files else None
        config.chat_template_date = self.chat_format.date.date().isoformat() if self.chat_format else None
        if config.dtype == "auto":
            rounds_to_nearest = isinstance(config.optimizer, Component) and not (config.lora or uses_muon(config))
            config.dtype = "mixed" if auto_dtype == "bf16" and rounds_to_nearest else auto_dtype  # type: ignore[assignment]

    def choose_batch_size(self, samples: float | None) -> None:
        """`samples` is the size of an epoch, if it is known."""
        config = self.config
        if not (config.global_batch_size or config.global_batch_tokens):
            config.global_batch_size = default_batch_size(samples or math.inf, with_lora=bool(config.lora))
            size = f"{samples:,.0f} samples" if samples else "a large dataset"
            log.info(f"Default global_batch_size={config.global_batch_size}, for {size}")

    def finish(self, special_tokens: list[int], end_tokens: list[int], largest: int, checkpoint: Path | None) -> Job:
        config, base = self.config, self.base
        if not self._only_sizes:
            self._cover_vocabulary(largest, checkpoint)
        if self.first_adapter:
            self.first_adapter.prepare(base)
        if self.method.rows == "scored pairs":
            base.add_score()
        elif base.architecture.has_score:
            name = self.first_adapter.files.name if self.first_adapter else base.name
            raise UserError(f"{name} is a reward model. Only the reward_model recipe trains one.")
        lora_spec = None
        if config.lora:
            lora_spec = asked_lora_spec(config, base.architecture, self.first_adapter, self.method)
            config.lora.rank, config.lora.alpha = lora_spec.rank, lora_spec.alpha
            config.lora.targets, config.lora.dora = list(lora_spec.targets), lora_spec.dora
        is_provisional = False
        if isinstance(config.optimizer, OptimizerSection) and config.optimizer.lr == "auto":
            config.optimizer.lr = default_lr(self.method, self.regime, base.architecture, lora_spec)
            is_provisional = config.optimizer.lr > self.method.default_lr[self.regime]
            how = {"full": "all weights", "lora": "LoRA", "scratch": "training from scratch"}[self.regime]
            width = f" at a width of {base.architecture.hidden_size:,}" * self.method.lr_follows_width
            proviso = ", unless the weights prove small" * is_provisional
            log.info(f"Default optimizer.lr={config.optimizer.lr:g}, for {how}{width}{proviso}")
        return Job(
            config=config,
            method=self.method,
            regime=self.regime,
            base=base,
            frozen_models={role: self._frozen_model(role, keys) for role, keys in self.method.frozen_models.items()},
            chat_format=self.chat_format,
            prompting=self.prompting,
            first_adapter=self.first_adapter,
            lora_spec=lora_spec,
            selection=Selection.of(config, base, lora_spec),
            special_tokens=tuple(special_tokens),
            end_tokens=tuple(end_tokens),
            lr_is_provisional=is_provisional,
        )

    def _chat_format(self) -> ChatFormat:
        config = self.config
        if config.tokenizer:
            path = Path(config.tokenizer).expanduser()
            place = path if path.exists() else ModelFiles.find(config.tokenizer).folder
        elif self.first_adapter and self.first_adapter.has_tokenizer:
            place = self.first_adapter.files.folder
        elif self.base.files:
            place = self.base.files.folder
        else:
            raise UserError("A model trained from scratch needs tokenizer=, a folder, a file or a Hub id.")
        tokenizer = load_tokenizer(place)
        tokenizer.add_tokens(config.added_tokens, special=False)
        models = [each.files.folder for each in (self.first_adapter, self.base) if each and each.files]
        self.prompting = starting_prompting(config, [tokenizer_folder(tokenizer.file), *models])
        chat_format = self.prompting.chat_format(tokenizer, config.chat_template)
        chat_format.padding = self.base.architecture.hf_config.get("pad_token_id")  # which transformers will read
        return chat_format

    def _cover_vocabulary(self, largest: int, checkpoint: Path | None) -> None:
        """Grows the table, but only for tokens that the data or the user brings: its adapter will not fit the base."""
        config, tokenizer, files = self.config, self.chat_format.tokenizer, self.base.files
        size, rows = tokenizer.vocab_size, self.base.original_vocab_size
        if size <= rows:
            return
        tokens = [largest, *tokenizer.new_tokens.values()]
        tokens += [tokenizer.whole_tokens.get(text, 0) for text in config.added_tokens]
        if config.lora and config.lora.train_tokens != "auto":
            tokens += [token for text in config.lora.train_tokens for token in tokenizer.encode(text)]
        earlier = [checkpoint, self.method.reference and ModelFiles.find(self.method.reference).folder]
        is_users = files is None or (config.tokenizer and self.chat_format.folder.resolve() != files.folder.resolve())
        if is_users or max(tokens) >= rows or any(stored_vocab_size(folder) > rows for folder in earlier if folder):
            log.info(f"The embedding grows from {rows:,} to {size:,} rows, to cover the tokenizer.")
            self.base.cover_vocabulary(size)

    def _frozen_model(self, role: str, keys: FrozenModel) -> ModelSource:
        if self._only_sizes:
            return _sized_model(*attrgetter(*keys)(self.config))
        files = ModelFiles.find(*attrgetter(*keys)(self.config))
        set_key(self.config, keys.revision_key, files.revision)
        model, ours, theirs = ModelSource(files), self.chat_format.tokenizer, load_tokenizer(files.folder)
        size = ours.vocab_size
        probe = [*range(0, size, max(1, size // 2000)), *ours.whole_tokens.values()]
        if theirs.vocab_size != size or any(ours.decode([token]) != theirs.decode([token]) for token in probe):
            raise UserError(
                f"The {role} {model.name} has another vocabulary ({theirs.vocab_size:,} tokens) than the trained model "
                f"({size:,}), so their predictions cannot be compared. Choose one with the same tokenizer."
            )
        return model


def _longest_sequence(config: Config, method: Method, data: Data) -> int:
    """In tokens. The rest of a stream is unknown, so there it is the limit."""
    assert config.max_seq_len is not None
    if any(part.store.report.estimated_rows is not None for part in data.train.parts):
        return config.max_seq_len
    longest = 1 + data.train.largest(lambda sample: max(len(each.inputs) for each in sample.sequences))
    return min(config.max_seq_len, longest + (method.generation.max_new_tokens if method.generation else 0))


def _max_seq_len(config: Config, base: ModelSource) -> int:
    context = base.architecture.max_seq_len
    if (asked := config.max_seq_len or context) > context:
        if base.architecture.context_is_limit:
            raise UserError(f"max_seq_len is past the model's context of {context:,}, where its RoPE would change.")
        log.warning(f"max_seq_len={asked:,} is past the model's context of {context:,} tokens.")
    return asked
