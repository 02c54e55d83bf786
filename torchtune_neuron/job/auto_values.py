"""Resolves the config keys that are unset or `auto`."""

import math
from typing import Literal

from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config.component import Component
from torchtune_neuron.config.method import Method
from torchtune_neuron.config.schema import Config, uses_muon
from torchtune_neuron.job.defaults import default_batch_size, default_lr
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

Regime = Literal["full", "lora", "scratch"]


def regime_of(config: Config, base: ModelSource) -> Regime:
    if config.lora:
        return "lora"
    return "full" if base.files or isinstance(config.model, str) else "scratch"


def resolve_dtype(config: Config, auto_dtype: str) -> str:
    """`auto_dtype` is the device's choice. bf16 becomes `mixed` if the optimizer would lose small updates in it."""
    if config.dtype != "auto":
        return config.dtype
    rounds_to_nearest = isinstance(config.optimizer, Component) and not (config.lora or uses_muon(config))
    return "mixed" if auto_dtype == "bf16" and rounds_to_nearest else auto_dtype


def resolve_batch_size(config: Config, samples: float | None) -> int | None:
    """`samples` is the size of an epoch, if it is known. Returns None if the batch is sized in tokens."""
    if config.global_batch_size or config.global_batch_tokens:
        return config.global_batch_size
    return default_batch_size(samples or math.inf, with_lora=bool(config.lora))


def resolve_lr(method: Method, regime: Regime, base: ModelSource, lora_spec: LoRASpec | None) -> tuple[float, bool]:
    """Returns the default learning rate, and whether `settle_lr` may lower it."""
    lr = default_lr(method, regime, base.architecture, lora_spec)
    return lr, lr > method.default_lr[regime]


def resolve_max_seq_len(config: Config, base: ModelSource) -> int:
    context = base.architecture.max_seq_len
    if (length := config.max_seq_len or context) > context:
        if base.architecture.context_is_limit:
            raise UserError(
                f"max_seq_len is past the model's context of {context:,} tokens, beyond which its RoPE scaling "
                "changes. Lower max_seq_len."
            )
        log.warning(f"max_seq_len={length:,} is past the model's context of {context:,} tokens.")
    return length
