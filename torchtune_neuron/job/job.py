"""The Job: everything that decides a run's result and is known without loading weights or opening a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from torchtune_neuron.checkpoint.adapter import StoredAdapter
from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config import Config
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.method import Method
from torchtune_neuron.config.read_only import read_only
from torchtune_neuron.config.row_kinds import Rows
from torchtune_neuron.config.schema import OptimizerSection, as_list, built_in_value, vision_of
from torchtune_neuron.config.typed import with_values
from torchtune_neuron.data.batches import Batches
from torchtune_neuron.data.dataset import Data, is_streamed
from torchtune_neuron.data.preparing import prepare_data
from torchtune_neuron.data.steps import StoredBatches
from torchtune_neuron.data.streamed_steps import StreamedBatches, check_streaming
from torchtune_neuron.job.auto_values import (
    Regime,
    regime_of,
    resolve_batch_size,
    resolve_dtype,
    resolve_lr,
    resolve_max_seq_len,
)
from torchtune_neuron.job.defaults import highest_default_lr
from torchtune_neuron.job.lora import configured_lora_spec
from torchtune_neuron.job.models import (
    announce_model,
    frozen_model,
    sized_model,
    with_needed_head,
    with_needed_vocabulary,
)
from torchtune_neuron.job.prompting import starting_format, trained_prompting
from torchtune_neuron.job.qat import configured_rounding
from torchtune_neuron.job.selection import Selection
from torchtune_neuron.job.vision import seeing_like, with_needed_vision
from torchtune_neuron.modules.formats.grids import Rounding
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.host_group import HostGroup
from torchtune_neuron.utils.hub import ModelFiles

_LONGEST_UNSEEN_SAMPLE = 2048  # the default `max_seq_len` when the data is not known in advance
_UNSEEN_BATCH = 32

Values = dict[str, Any]  # by dotted config key


@dataclass(frozen=True, kw_only=True)
class Job:
    """A job never changes after it is made. Use `dataclasses.replace` to get a modified copy."""

    config: Config  # a read-only copy, with no `auto` left in a key that decides the result
    method: Method
    regime: Regime
    base: ModelSource
    frozen_models: Mapping[str, ModelSource]
    chat_format: ChatFormat
    prompting: Prompting  # the prompt format, which is saved with every model that the job writes
    first_adapter: StoredAdapter | None  # the adapter that `lora.init_from` names
    lora_spec: LoRASpec | None
    # These four come from `qat`, `freeze`, `fp8` and `router_loss_weight`, unless the recipe redeclares those keys.
    rounding: Rounding | None
    selection: Selection
    fp8: bool
    router_loss_weight: float
    special_tokens: tuple[int, ...]  # the special and added tokens that the data uses
    end_tokens: tuple[int, ...]  # the tokens that end the data's answers
    lr_is_provisional: bool  # a raised default learning rate, which `settle_lr` may lower once it sees the weights

    def __post_init__(self) -> None:
        for name in ("config", "method", "frozen_models", "prompting", "selection"):
            object.__setattr__(self, name, read_only(getattr(self, name)))


class Prepared(NamedTuple):
    job: Job
    data: Data
    batches: Batches


class _Start(NamedTuple):
    """What is known before the tokenizer and the data are read."""

    config: Config  # with its hardware profiles applied
    method: Method
    base: ModelSource
    first_adapter: StoredAdapter | None
    auto_dtype: str


def prepare(
    config: Config, auto_dtype: str = "fp32", *, checkpoint: Path | None = None, rows: Rows | None = None
) -> Prepared:
    """Reads the model's config and tokenizer, and tokenizes the data. `rows` overrides `Method.rows`."""
    start = _start(config, ModelSource.of(config), auto_dtype)
    config, method = start.config, replace(start.method, rows=rows or start.method.rows)
    chat_format, prompting = starting_format(config, start.base, start.first_adapter)
    max_seq_len = resolve_max_seq_len(config, start.base)
    check_streaming(config, method.row_kind)
    data = prepare_data(config, chat_format, max_seq_len, method.rows)
    prompting = trained_prompting(prompting, config, data, _longest_sequence(max_seq_len, method, data))
    if data.has_chats:
        log.info(f"Chat template: {data.chat_format.description}")
    sizes = [part.size for part in data.train.parts]
    values: Values = {
        "max_seq_len": max_seq_len,
        "global_batch_size": resolve_batch_size(config, sum(sizes) if all(sizes) else None),
    }
    values |= {f"{key}.revision": revision for key, revision in data.revisions.items()}
    largest = max(dataset.largest_token for dataset in (data.train, data.validation) if dataset)
    base = with_needed_vocabulary(start.base, config, data.chat_format, largest, checkpoint)
    base = with_needed_vision(base, config, method, data)
    special_tokens, end_tokens = data.tokens_in_reports("whole_tokens"), _end_tokens(method, data)
    if processor := data.chat_format.image_processor:  # features replace this token, so its embedding is never read
        unread = data.chat_format.tokenizer.whole_tokens[processor.feature_token]
        special_tokens = [token for token in special_tokens if token != unread]
    job = _job(
        start._replace(method=method, base=base), values, data.chat_format, prompting, special_tokens, end_tokens
    )
    if is_streamed(config):
        vocab_size = job.base.architecture.vocab_size
        return Prepared(
            job, data, StreamedBatches(data.train, job.config, job.chat_format, vocab_size, data.validation)
        )
    return Prepared(job, data, StoredBatches(data.train, job.config))


def job_without_data(config: Config, auto_dtype: str) -> Job:
    """Returns the job for a user's own training loop, whose samples come later and are assumed to be chats."""
    start = _start(config, ModelSource.of(config), auto_dtype)
    batch_size = None if config.global_batch_tokens else config.global_batch_size or _UNSEEN_BATCH
    config = start.config
    chat_format, prompting = starting_format(config, start.base, start.first_adapter)
    max_seq_len = min(resolve_max_seq_len(config, start.base), config.max_seq_len or _LONGEST_UNSEEN_SAMPLE)
    chat = chat_format.render([{"role": role, "content": "Hello"} for role in ("user", "assistant")])
    used = sorted(set(chat_format.tokenizer.encode(chat)) & set(chat_format.tokenizer.whole_tokens.values()))
    prompting = trained_prompting(prompting, config, None, max_seq_len)
    base = with_needed_vocabulary(start.base, config, chat_format, max(used, default=0), None)
    base = with_needed_vision(base, config, start.method, None)
    values = {"max_seq_len": max_seq_len, "global_batch_size": batch_size}
    return _job(start._replace(base=base), values, chat_format, prompting, used, chat_format.end_tokens)


def job_from_sizes(config: Config, auto_dtype: str) -> Job:
    """Returns a job that can only be planned. It has no tokenizer or data, and a builder may replace its model."""
    base = sized_model(config.model, config.model_revision) if isinstance(config.model, str) else ModelSource.of(config)
    if vision_of(config).train_tower:
        raise UserError("What a trained vision tower costs depends on its images. Name a dataset that has them.")
    start = _start(config, base, auto_dtype)
    max_seq_len = start.config.max_seq_len or min(base.architecture.max_seq_len, _LONGEST_UNSEEN_SAMPLE)
    values = {"max_seq_len": max_seq_len, "global_batch_size": resolve_batch_size(start.config, None)}
    return _job(start, values, None, Prompting(), [], [])


def settle_lr(job: Job, group: HostGroup) -> Job:
    """Returns the job with a provisional learning rate lowered to suit the weights' size. Downloads the weights."""
    if not job.lr_is_provisional:
        return job
    size = group.on_main(job.base.weight_size)
    lr, highest = attrgetter("optimizer.lr")(job.config), highest_default_lr(job.method, job.regime, size)
    if highest < lr:
        log.info(f"The default learning rate is lowered, because the weights are small (root mean square {size:.2g}).")
    return replace(job, config=with_values(job.config, {"optimizer.lr": min(lr, highest)}), lr_is_provisional=False)


def _start(asked: Config, base: ModelSource, auto_dtype: str) -> _Start:
    config = with_profiles(asked, base.architecture.parameters)
    announce_model(config, base)
    init_from = config.lora and config.lora.init_from
    first_adapter = StoredAdapter(ModelFiles.find(init_from)) if init_from else None
    return _Start(config, config.training_method(), base, first_adapter, auto_dtype)


def _job(
    start: _Start,
    values: Values,
    chat_format: ChatFormat | None,
    prompting: Prompting,
    special_tokens: Sequence[int],
    end_tokens: Sequence[int],
) -> Job:
    """Resolves the remaining `auto` keys, and writes them and `values` into the job's copy of the config."""
    config, method = start.config, start.method
    base = with_needed_head(start.base, method, start.first_adapter)
    regime = regime_of(config, base)
    values = values | {
        "model_revision": base.files.revision if base.files else None,
        "chat_template_date": prompting.chat_template_date,
        "dtype": resolve_dtype(config, start.auto_dtype),
    }
    lora_spec = configured_lora_spec(config, base.architecture, start.first_adapter, method) if config.lora else None
    rounding = configured_rounding(config, values["dtype"], base.architecture, lora_spec)
    if lora_spec:
        lora_spec = replace(lora_spec, rounding=rounding)
        values |= {"lora.rank": lora_spec.rank, "lora.alpha": lora_spec.alpha}
        values |= {"lora.targets": list(lora_spec.targets), "lora.dora": lora_spec.dora}
    lr_is_provisional = False
    if isinstance(config.optimizer, OptimizerSection) and config.optimizer.lr == "auto":
        values["optimizer.lr"], lr_is_provisional = resolve_lr(method, regime, base, lora_spec)
    frozen_models = {}
    for role, keys in method.frozen_models.items():
        model = frozen_model(role, keys, config, chat_format.tokenizer if chat_format else None)
        frozen_models[role] = seeing_like(model, role, base, chat_format)
        if model.files:
            values[keys.revision_key] = model.files.revision
    return Job(
        config=with_values(config, values),
        method=method,
        regime=regime,
        base=base,
        frozen_models=frozen_models,
        chat_format=chat_format,  # type: ignore[arg-type]  # planning does not read it
        prompting=prompting,
        first_adapter=start.first_adapter,
        lora_spec=lora_spec,
        rounding=rounding,
        selection=Selection.of(config, base, lora_spec),
        fp8=bool(built_in_value(config, "fp8")),
        router_loss_weight=built_in_value(config, "router_loss_weight") or 0.0,
        special_tokens=tuple(special_tokens),
        end_tokens=tuple(end_tokens),
        lr_is_provisional=lr_is_provisional,
    )


def _end_tokens(method: Method, data: Data) -> list[int]:
    if not method.generation:
        return data.tokens_in_reports("end_tokens")
    # Sampled answers end where the sampler stops.
    chat_format = data.chat_format
    return chat_format.end_tokens if data.has_chats else as_list(chat_format.tokenizer.named_id("eos_token"))


def _longest_sequence(max_seq_len: int, method: Method, data: Data) -> int:
    """Returns the longest sequence in tokens. For streamed data it is unknown, so this returns `max_seq_len`."""
    if any(part.store.report.estimated_rows is not None for part in data.train.parts):
        return max_seq_len
    longest = 1 + data.train.largest(lambda sample: max(len(sequence.inputs) for sequence in sample.sequences))
    if generation := method.generation:
        longest += generation.added_prompt_tokens + generation.max_new_tokens
    return min(max_seq_len, longest)
