"""The Job: all that decides a run's result, as far as it is known without weights or a device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torchtune_neuron.checkpoint.adapter import StoredAdapter
from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config import Config
from torchtune_neuron.config.component import Component
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.method import Method
from torchtune_neuron.config.read_only import read_only
from torchtune_neuron.config.row_kinds import Rows
from torchtune_neuron.config.schema import OptimizerSection, as_list, built_in_value, uses_muon
from torchtune_neuron.config.typed import with_values
from torchtune_neuron.data.batches import Batches
from torchtune_neuron.data.dataset import Data, is_streamed
from torchtune_neuron.data.preparing import prepare_data
from torchtune_neuron.data.steps import StoredBatches
from torchtune_neuron.data.streamed_steps import StreamedBatches, check_streaming
from torchtune_neuron.job.defaults import default_batch_size, default_lr, highest_default_lr
from torchtune_neuron.job.lora import asked_lora_spec
from torchtune_neuron.job.models import (
    announce_model,
    frozen_model,
    sized_model,
    with_needed_head,
    with_needed_vocabulary,
)
from torchtune_neuron.job.prompting import starting_format, trained_prompting
from torchtune_neuron.job.selection import Selection
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.host_group import HostGroup
from torchtune_neuron.utils.hub import ModelFiles

_LONGEST_UNSEEN_SAMPLE = 2048  # the default `max_seq_len` where there is no data to plan by
_UNSEEN_BATCH = 32

Regime = Literal["full", "lora", "scratch"]
Values = dict[str, Any]  # by dotted config key


@dataclass(frozen=True, kw_only=True)
class Job:
    """Nothing in a job changes after it is made. `dataclasses.replace` gives another one."""

    config: Config  # a read-only copy, with no `auto` left in a key that decides the result
    method: Method
    regime: Regime
    base: ModelSource
    frozen_models: Mapping[str, ModelSource]
    chat_format: ChatFormat
    prompting: Prompting  # the record of it, which goes with every model that the job writes
    first_adapter: StoredAdapter | None  # that of `lora.init_from`
    lora_spec: LoRASpec | None
    # These three hold the keys `freeze`, `fp8` and `router_loss_weight`, unless the recipe declared them as its own.
    selection: Selection
    fp8: bool
    router_loss_weight: float
    special_tokens: tuple[int, ...]  # the special and added ones that the data uses
    end_tokens: tuple[int, ...]  # that it ends answers with
    lr_is_provisional: bool  # a default above the method's usual one, until `settle_lr` has seen the weights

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
    """Reads the model's small files and tokenizes the data. `config` is not changed. `rows` overrules `Method.rows`."""
    start = _start(config, ModelSource.of(config), auto_dtype)
    config, method = start.config, replace(start.method, rows=rows or start.method.rows)
    chat_format, prompting = starting_format(config, start.base, start.first_adapter)
    max_seq_len = _max_seq_len(config, start.base)
    check_streaming(config, method.row_kind)
    data = prepare_data(config, chat_format, max_seq_len, method.rows)
    prompting = trained_prompting(prompting, config, data, _longest_sequence(max_seq_len, method, data))
    if data.has_chats:
        log.info(f"Chat template: {data.chat_format.description}")
    sizes = [part.size for part in data.train.parts]
    values: Values = {
        "max_seq_len": max_seq_len,
        "global_batch_size": _batch_size(config, sum(sizes) if all(sizes) else None),
    }
    values |= {f"{key}.revision": revision for key, revision in data.revisions.items()}
    largest = max(each.largest_token for each in (data.train, data.validation) if each)
    base = with_needed_vocabulary(start.base, config, data.chat_format, largest, checkpoint)
    special_tokens, end_tokens = data.tokens_in_reports("whole_tokens"), _end_tokens(method, data)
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
    """The job of a loop that brings its own samples. They are taken to be chats."""
    start = _start(config, ModelSource.of(config), auto_dtype)
    batch_size = None if config.global_batch_tokens else config.global_batch_size or _UNSEEN_BATCH
    config = start.config
    chat_format, prompting = starting_format(config, start.base, start.first_adapter)
    max_seq_len = min(_max_seq_len(config, start.base), config.max_seq_len or _LONGEST_UNSEEN_SAMPLE)
    chat = chat_format.render([{"role": role, "content": "Hello"} for role in ("user", "assistant")])
    used = sorted(set(chat_format.tokenizer.encode(chat)) & set(chat_format.tokenizer.whole_tokens.values()))
    prompting = trained_prompting(prompting, config, None, max_seq_len)
    base = with_needed_vocabulary(start.base, config, chat_format, max(used, default=0), None)
    values = {"max_seq_len": max_seq_len, "global_batch_size": batch_size}
    return _job(start._replace(base=base), values, chat_format, prompting, used, chat_format.end_tokens)


def job_from_sizes(config: Config, auto_dtype: str) -> Job:
    """A job that can only be planned: it has no tokenizer or data, and a builder may stand for its model."""
    base = sized_model(config.model, config.model_revision) if isinstance(config.model, str) else ModelSource.of(config)
    start = _start(config, base, auto_dtype)
    max_seq_len = start.config.max_seq_len or min(base.architecture.max_seq_len, _LONGEST_UNSEEN_SAMPLE)
    values = {"max_seq_len": max_seq_len, "global_batch_size": _batch_size(start.config, None)}
    return _job(start, values, None, Prompting(), [], [])


def settle_lr(job: Job, group: HostGroup) -> Job:
    """The job with a provisional learning rate lowered to what the model's weights bear. This fetches them."""
    if not job.lr_is_provisional:
        return job
    size = group.on_main(job.base.weight_size)
    lr, highest = attrgetter("optimizer.lr")(job.config), highest_default_lr(job.method, job.regime, size)
    if highest < lr:
        log.info(f"Default optimizer.lr={highest:g}, lowered for weights as small as {size:.2g}")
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
    """Decides the keys that are still open, and writes them and `values` into the job's copy of the config."""
    config, method = start.config, start.method
    base = with_needed_head(start.base, method, start.first_adapter)
    regime = _regime(config, base)
    values = values | {
        "model_revision": base.files.revision if base.files else None,
        "chat_template_date": prompting.chat_template_date,
        "dtype": _dtype(config, start.auto_dtype),
    }
    lora_spec = asked_lora_spec(config, base.architecture, start.first_adapter, method) if config.lora else None
    if lora_spec:
        values |= {"lora.rank": lora_spec.rank, "lora.alpha": lora_spec.alpha}
        values |= {"lora.targets": list(lora_spec.targets), "lora.dora": lora_spec.dora}
    lr_is_provisional = False
    if isinstance(config.optimizer, OptimizerSection) and config.optimizer.lr == "auto":
        values["optimizer.lr"], lr_is_provisional = _default_lr(method, regime, base, lora_spec)
    frozen_models = {}
    for role, keys in method.frozen_models.items():
        model = frozen_models[role] = frozen_model(role, keys, config, chat_format.tokenizer if chat_format else None)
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
        selection=Selection.of(config, base, lora_spec),
        fp8=bool(built_in_value(config, "fp8")),
        router_loss_weight=built_in_value(config, "router_loss_weight") or 0.0,
        special_tokens=tuple(special_tokens),
        end_tokens=tuple(end_tokens),
        lr_is_provisional=lr_is_provisional,
    )


def _regime(config: Config, base: ModelSource) -> Regime:
    if config.lora:
        return "lora"
    return "full" if base.files or isinstance(config.model, str) else "scratch"


def _dtype(config: Config, auto_dtype: str) -> str:
    if config.dtype != "auto":
        return config.dtype
    rounds_to_nearest = isinstance(config.optimizer, Component) and not (config.lora or uses_muon(config))
    return "mixed" if auto_dtype == "bf16" and rounds_to_nearest else auto_dtype


def _batch_size(config: Config, samples: float | None) -> int | None:
    """`samples` is the size of an epoch, if it is known."""
    if config.global_batch_size or config.global_batch_tokens:
        return config.global_batch_size
    batch_size = default_batch_size(samples or math.inf, with_lora=bool(config.lora))
    size = f"{samples:,.0f} samples" if samples else "a large dataset"
    log.info(f"Default global_batch_size={batch_size}, for {size}")
    return batch_size


def _default_lr(method: Method, regime: Regime, base: ModelSource, lora_spec: LoRASpec | None) -> tuple[float, bool]:
    """The default learning rate, and whether `settle_lr` may lower it."""
    lr = default_lr(method, regime, base.architecture, lora_spec)
    is_provisional = lr > method.default_lr[regime]
    reason = {"full": "all weights", "lora": "LoRA", "scratch": "training from scratch"}[regime]
    if method.lr_follows_width:
        reason += f" at a width of {base.architecture.hidden_size:,}"
    if is_provisional:
        reason += ", unless the weights prove small"
    log.info(f"Default optimizer.lr={lr:g}, for {reason}")
    return lr, is_provisional


def _end_tokens(method: Method, data: Data) -> list[int]:
    if not method.generation:
        return data.tokens_in_reports("end_tokens")
    # Sampled answers end where the sampler stops.
    chat_format = data.chat_format
    return chat_format.end_tokens if data.has_chats else as_list(chat_format.tokenizer.named_id("eos_token"))


def _longest_sequence(max_seq_len: int, method: Method, data: Data) -> int:
    """In tokens. The rest of a stream is unknown, so there it is the limit."""
    if any(part.store.report.estimated_rows is not None for part in data.train.parts):
        return max_seq_len
    longest = 1 + data.train.largest(lambda sample: max(len(each.inputs) for each in sample.sequences))
    return min(max_seq_len, longest + (method.generation.max_new_tokens if method.generation else 0))


def _max_seq_len(config: Config, base: ModelSource) -> int:
    context = base.architecture.max_seq_len
    if (asked := config.max_seq_len or context) > context:
        if base.architecture.context_is_limit:
            raise UserError(f"max_seq_len is past the model's context of {context:,}, where its RoPE would change.")
        log.warning(f"max_seq_len={asked:,} is past the model's context of {context:,} tokens.")
    return asked
