"""Translates a torchtune config and its overrides to our keys."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchtune_neuron.config.component import COMPONENT_KEY
from torchtune_neuron.config.overrides import apply_override
from torchtune_neuron.config.schema import DatasetSection, DistributedConfig
from torchtune_neuron.config.torchtune import datasets, sections
from torchtune_neuron.config.torchtune.names import Alias, refuse, refuse_by_word
from torchtune_neuron.config.typed import field_types
from torchtune_neuron.config.yaml_files import escaped, resolved
from torchtune_neuron.utils.errors import UserError, suggest

_RENAMED = {
    **{key: key for key in ("output_dir", "device", "dtype", "epochs", "max_steps_per_epoch", "shuffle", "seed")},
    **{
        key: key
        for key in ("resume_from_checkpoint", "log_every_n_steps", "run_val_every_n_steps", "save_every_n_steps")
    },
    "enable_activation_checkpointing": "activation_checkpointing",
    "enable_activation_offloading": "activation_offloading",
    "fsdp_cpu_offload": "parallel.cpu_offload",
    "tensor_parallel_dim": "parallel.tensor",
    "context_parallel_dim": "parallel.context",
    "data_parallel_shard_dim": "parallel.shard",
    "data_parallel_replicate_dim": "parallel.replicate",
    "kd_ratio": "distill.ratio",
}
_NEEDLESS = (
    "profiler", "log_peak_memory_stats", "log_level", "low_cpu_ram", "custom_sharded_layers", "fsdp", "collate_fn",
    "tensor_parallel_plan", "batch_size_val", "teacher_model", "kd_loss", "enable_async_checkpointing", "ac_mode",
    "ac_option", "resize_token_embeddings", "cudnn_deterministic_mode",
)  # fmt: skip
_TRANSLATED = (
    "model", "tokenizer", "checkpointer", "teacher_checkpointer", "ref_checkpointer", "dataset", "dataset_val", "loss",
    "optimizer", "optimizer_in_bwd", "lr_scheduler", "batch_size", "gradient_accumulation_steps", "clip_grad_norm",
    "compile", "metric_logger", "save_adapter_weights_only", "fsdp_reshard_after_forward",
    "enable_fp8_training", "fp8_recipe_name",
)  # fmt: skip
_THEIRS = (*_RENAMED, *_NEEDLESS, *_TRANSLATED)
_SIGNS_OF_WHAT_WE_LACK = {"quantizer": "qat", "policy_model": "ppo", "tasks": "eval", "prompt": "generat"}
# Our own keys inside the sections that both packages have.
_OURS_WITHIN = {
    "optimizer": {"state_bits", "in_backward", "groups"},
    "lr_scheduler": {"name", "warmup_steps", "warmup_ratio", "warmup_from_zero", "min_lr_ratio", "decay_ratio"},
    "dataset": set(field_types(DatasetSection)) - {"source", "split", "name", "revision"},
}
_THEIR_DEFAULTS = {"lr_scheduler": "constant", "clip_grad_norm": None, "drop_last": True, "export_every_epoch": True}


def is_torchtune_config(values: dict[str, Any]) -> bool:
    sections = (section for section in values.values() if isinstance(section, dict))
    return any(str(section.get(COMPONENT_KEY)).startswith("torchtune.") for section in sections)


def translate(
    name: str, values: dict[str, Any], overrides: Sequence[str], alias: Alias | None, schema: type, devices: int
) -> tuple[dict[str, Any], list[str], list[str]]:
    """Returns our values, the overrides that use our keys, and notes. With an `alias`, `values` are already ours."""
    theirs = {} if alias else values
    ours_after = [override for override in overrides if not _is_theirs(override, theirs, is_alias=bool(alias))]
    their_overrides = [override for override in overrides if override not in ours_after]
    for override in sorted(their_overrides, key=lambda override: not override.startswith("~")):  # deletions first
        key, _, text = override.partition("=")
        swaps = isinstance(theirs.get(key), dict) and COMPONENT_KEY in theirs[key] and text not in ("null", "None")
        apply_override(theirs, f"{key}.{COMPONENT_KEY}={text}" if swaps else override, None)
    referred_to = set(re.findall(r"\$\{(\w+)", json.dumps(theirs, default=str)))
    theirs = resolved(theirs)
    _refuse_what_we_lack(theirs)
    own_keys = {key: value for key, value in theirs.items() if key not in _THEIRS and key not in referred_to}
    for key in own_keys.keys() - field_types(schema).keys():
        raise UserError(f"Unknown key '{key}' in {name}. {suggest(key, _THEIRS)}")

    needless = [key for key in theirs if key in _NEEDLESS]
    dotted = dict(_translated(theirs, needless, is_whole=not alias, devices=devices))
    if not issubclass(schema, DistributedConfig):
        needless += [key for key, ours in _RENAMED.items() if ours in dotted and ours.startswith("parallel")]
        dotted = {key: value for key, value in dotted.items() if not key.startswith("parallel")}
    result = values if alias else {}
    if alias:
        for override in alias.overrides:
            apply_override(result, override, schema)
    for key, value in (dotted | own_keys).items():
        _set(result, key, escaped(value))
    notes = [f"torchtune's {name} is our config {alias.name}." if alias else f"Translated torchtune's config {name}."]
    if needless:
        notes.append(f"These keys are not needed here, and are ignored: {', '.join(needless)}")
    return result, ours_after, notes


def _translated(theirs: dict[str, Any], needless: list[str], *, is_whole: bool, devices: int) -> sections.Keys:
    """Yields our dotted keys and their values.

    `is_whole` is false when `theirs` is only the overrides of a built-in config name, so any key may be absent.
    """
    if is_whole:
        yield from _THEIR_DEFAULTS.items()
        if (theirs.get("epochs") or 1) > 1:
            yield "save_every_n_epochs", 1
    for key, ours in _RENAMED.items():
        value = theirs.get(key)
        is_their_default = value is None or (
            is_whole
            and (ours.startswith("parallel") or "offload" in key)
            and value in (False, 1, -1)
            and value is not True
        )
        if not is_their_default and not (key == "run_val_every_n_steps" and not theirs.get("dataset_val")):
            yield ours, "auto" if value == -1 else value
    if theirs.get("clip_grad_norm") is not None:
        # torchtune uses infinity to log the norm without clipping. We always log the norm.
        yield "clip_grad_norm", None if str(theirs["clip_grad_norm"]) == "inf" else theirs["clip_grad_norm"]
    elif "clip_grad_norm" in theirs:
        yield "clip_grad_norm", None
    if "compile" in theirs:
        yield (
            "compile",
            bool(theirs["compile"].get("model", True) if isinstance(theirs["compile"], dict) else theirs["compile"]),
        )
    if "fsdp_reshard_after_forward" in theirs:
        yield "parallel.reshard_after_forward", theirs["fsdp_reshard_after_forward"]
    yield from sections.model(theirs, needless)
    yield from sections.tokenizer(theirs)
    yield from sections.optimizer(theirs, needless, devices)
    yield from sections.schedule(theirs)
    yield from sections.loss(theirs, needless)
    yield from sections.logger(theirs, needless)
    yield from datasets.translated(theirs)
    yield from _batch(theirs, devices)


def _batch(theirs: dict[str, Any], devices: int) -> sections.Keys:
    if "batch_size" not in theirs and "gradient_accumulation_steps" not in theirs:
        return
    factors = (theirs.get("batch_size", 2), theirs.get("gradient_accumulation_steps", 1))
    if not all(type(factor) is int for factor in factors):
        raise UserError("batch_size and gradient_accumulation_steps must be whole numbers.")
    sharing = (theirs.get("tensor_parallel_dim") or 1) * (theirs.get("context_parallel_dim") or 1)
    rows = factors[0] * factors[1] * max(1, devices // sharing)
    if not datasets.is_packed(theirs):
        yield "global_batch_size", rows
    elif length := (theirs.get("tokenizer") or {}).get("max_seq_len"):
        yield "global_batch_tokens", rows * length
    else:
        raise UserError("A packed dataset needs tokenizer.max_seq_len, the length of a pack.")


def _refuse_what_we_lack(theirs: dict[str, Any]) -> None:
    for key, word in sorted(_SIGNS_OF_WHAT_WE_LACK.items(), key=lambda item: item[0] == "quantizer"):
        if theirs.get(key):
            refuse_by_word(word)
    if theirs.get("enable_fp8_training"):
        refuse("torchtune's fp8 recipes. Remove enable_fp8_training, and set fp8=true")


def _is_theirs(override: str, theirs: dict[str, Any], *, is_alias: bool) -> bool:
    key, _, text = override.removeprefix("~").partition("=")
    first, _, rest = key.partition(".")
    if first not in _THEIRS and first not in theirs:
        return False
    if rest:
        name = rest.partition(".")[0]
        return name not in _OURS_WITHIN.get(first, ()) and not (
            is_alias and first == "dataset" and name == "source" and text not in datasets.FILE_FORMATS
        )
    names_a_class = bool(re.fullmatch(r"\w+(\.\w+)+", text)) and not Path(text).exists()
    if first in ("model", "tokenizer", "dataset", "dataset_val", "lr_scheduler", "metric_logger") and text not in (
        "",
        "null",
        "None",
    ):
        return names_a_class and not re.search(r"\.(jsonl?|[ct]sv|txt|parquet|gz)$", text)
    return not (is_alias and override.startswith("~"))


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for name in parents:
        if not isinstance(values.get(name), dict):
            values[name] = {"source": values[name]} if name == "dataset" and name in values else {}
        values = values[name]
    values[last] = value
