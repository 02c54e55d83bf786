"""What a resumed run keeps from the saved one, and what it reports as changed."""

import copy
import json
from dataclasses import MISSING, fields
from operator import attrgetter
from typing import Any

from torchtune_neuron.config.component import COMPONENT_KEY
from torchtune_neuron.config.schema import Config, OptimizerSection, as_list
from torchtune_neuron.config.typed import field_types, set_key, unstructure
from torchtune_neuron.console import log
from torchtune_neuron.data.steps import StoredBatches
from torchtune_neuron.redaction import hidden
from torchtune_neuron.training.output import TrainerState

# Any other key counts as changing it, a recipe's own too.
_LEAVE_THE_RESULT = (
    "device", "hardware", "parallel", "compile", "activation_checkpointing", "activation_offloading", "ray",
    "output_dir", "save_every_n_steps", "save_every_n_epochs", "save_every_n_minutes", "keep_last_n", "save_only_model",
    "export_every_epoch", "resume_from_checkpoint", "log_every_n_steps", "metric_logger", "on_bad_row",
    "max_lost_share", "val_answers", "remote_dir", "save_in_background",
)  # fmt: skip


def with_pins(config: Config, saved: dict[str, Any]) -> Config:
    """A copy of the config with the revisions, date, dtype and defaults of the saved run, which may differ now."""
    config = copy.deepcopy(config)
    if saved["model"] == unstructure(config.model):
        config.model_revision = config.model_revision or saved["model_revision"]
    config.chat_template_date = config.chat_template_date or saved["chat_template_date"]
    if config.dtype == "auto":
        config.dtype = saved["dtype"]
    if not (config.global_batch_size or config.global_batch_tokens or saved["global_batch_tokens"]):
        config.global_batch_size = saved["global_batch_size"]
    is_auto = isinstance(config.optimizer, OptimizerSection) and config.optimizer.lr == "auto"
    if is_auto and COMPONENT_KEY not in saved["optimizer"]:
        set_key(config, "optimizer.lr", saved["optimizer"]["lr"])
    for key in ("dataset", "dataset_val"):
        revisions = {str(each["source"]): each["revision"] for each in as_list(saved[key]) if isinstance(each, dict)}
        for section in as_list(getattr(config, key)):
            if not isinstance(section, float):
                section.revision = section.revision or revisions.get(str(section.source))
    for keys in config.training_method().frozen_models.values():
        name, revision = attrgetter(*keys)(config)
        if revision is None and _at(saved, keys.name_key) == name:
            set_key(config, keys.revision_key, _at(saved, keys.revision_key))
    return config


def report_changes(saved: TrainerState, config: Config, batches: StoredBatches) -> None:
    """Warns of every difference from the saved run that changes the result."""
    then, now = (_deciding(each) for each in (_with_defaults(hidden(saved.settings), config), recorded(config)))
    changes = [line for key in now if key in then for line in _differences(key, then[key], now[key])]
    if saved.total_steps != batches.total_steps:
        changes.append(f"the number of steps ({saved.total_steps} then, {batches.total_steps} now)")
    if saved.data != batches.fingerprint:
        changes.append("the training data")
    if changes:
        log.warning(f"This will not repeat the saved run exactly, since these changed: {'; '.join(changes)}.")


def recorded(config: Config) -> dict[str, Any]:
    """Its values as `state.json` holds them."""
    return json.loads(json.dumps(hidden(unstructure(config)), default=str))


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _with_defaults(saved: Any, section: Any) -> Any:
    """Saved values, with the default of each key that their release did not have yet."""
    if not (isinstance(saved, dict) and field_types(type(section))) or COMPONENT_KEY in saved:
        return saved
    filled = {}
    for field in fields(section):
        if field.name in saved:
            filled[field.name] = _with_defaults(saved[field.name], getattr(section, field.name))
        elif (default := field.default_factory() if callable(field.default_factory) else field.default) is not MISSING:
            filled[field.name] = unstructure(default)
    return filled


def _deciding(settings: dict[str, Any]) -> dict[str, Any]:
    """The values that decide the result by more than rounding."""
    settings = copy.deepcopy(settings)
    lora = settings.get("lora") or {}
    lora.pop("merge", None)
    # Cuts decide which samples share a row under `concat`, and which noise dropout draws.
    if settings["packing"] != "concat" and not lora.get("dropout"):
        settings |= {"packing": "auto", "tokens_per_pass": "auto"}
    for section in (each for key in ("dataset", "dataset_val") for each in as_list(settings[key])):
        if isinstance(section, dict):  # a file may move; the fingerprint covers its rows
            for key in ("source", "on_bad_row", "max_lost_share", "format", "sheet", "encoding"):
                section.pop(key, None)
    return {key: value for key, value in settings.items() if key not in _LEAVE_THE_RESULT}


def _differences(key: str, then: Any, now: Any) -> list[str]:
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now) and dict in map(type, now):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if isinstance(then, dict) and isinstance(now, dict):
        return [line for name in then | now for line in _differences(f"{key}.{name}", then.get(name), now.get(name))]
    return [] if then == now else [f"{key} ({str(then)[:60]} then, {str(now)[:60]} now)"]
