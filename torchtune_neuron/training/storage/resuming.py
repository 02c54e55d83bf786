"""Compares a resumed run with the saved one: which settings carry over, and which changes are refused or reported."""

import copy
import json
from dataclasses import MISSING, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

from torchtune_neuron.config.component import COMPONENT_KEY
from torchtune_neuron.config.schema import Change, Config, DatasetSection, OptimizerSection, as_list
from torchtune_neuron.config.typed import field_types, set_key, unstructure
from torchtune_neuron.data.batches import Batches
from torchtune_neuron.job.job import Job, Prepared
from torchtune_neuron.optim.lr_schedule import lr_factor
from torchtune_neuron.training.storage import older_checkpoints
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.redaction import hidden

# Keys that do not affect the trained weights. Every other key is assumed to, including a recipe's own.
_DO_NOT_AFFECT_RESULT = (
    "device", "hardware", "parallel", "compile", "activation_checkpointing", "activation_offloading", "ray",
    "output_dir", "save_every_n_steps", "save_every_n_epochs", "save_every_n_minutes", "keep_last_n", "save_only_model",
    "export_every_epoch", "resume_from_checkpoint", "log_every_n_steps", "metric_logger", "on_bad_row",
    "max_lost_share", "val_answers", "remote_dir", "save_in_background", "resume_with_changed",
)  # fmt: skip
# The dataset keys that select its rows and their text.
_READING_KEYS = (
    "name", "split", "revision", "load_options", "columns", "format", "system_prompt", "sheet", "encoding", "quoting",
    "hidden_rows",
)  # fmt: skip


def with_pins(config: Config, saved: dict[str, Any]) -> Config:
    """Returns a copy of the config, with revisions, date, dtype and defaults pinned to the saved run's values."""
    config = copy.deepcopy(config)
    if saved["model"] == unstructure(config.model):
        config.model_revision = config.model_revision or saved.get("model_revision")
    config.chat_template_date = config.chat_template_date or saved.get("chat_template_date")
    if config.dtype == "auto":
        config.dtype = saved.get("dtype", "auto")
    if not (config.global_batch_size or config.global_batch_tokens or saved.get("global_batch_tokens")):
        config.global_batch_size = saved.get("global_batch_size")
    is_auto = isinstance(config.optimizer, OptimizerSection) and config.optimizer.lr == "auto"
    if is_auto and COMPONENT_KEY not in saved["optimizer"] and type(saved["optimizer"].get("lr")) in (int, float):
        set_key(config, "optimizer.lr", saved["optimizer"]["lr"])
    for key in ("dataset", "dataset_val"):
        revisions = {
            str(saved_section.get("source")): saved_section.get("revision") for saved_section in _sections(saved, key)
        }
        for section in as_list(getattr(config, key)):
            if not isinstance(section, float):
                section.revision = section.revision or revisions.get(str(section.source))
    for keys in config.training_method().frozen_models.values():
        name, revision = attrgetter(*keys)(config)
        if revision is None and _at(saved, keys.name_key) == name:
            set_key(config, keys.revision_key, _at(saved, keys.revision_key))
    return config


def changed_inputs(saved: TrainerState, folder: Path, prepared: Prepared, inputs: dict[str, str]) -> dict[str, Change]:
    """Returns the keys whose data or model changed after `folder` was trained. `inputs` are the current digests."""
    config = prepared.job.config
    then, now = _with_defaults(hidden(saved.settings), config), recorded(config)
    changed: dict[str, Change] = {}
    if _has_other_data("dataset", then, now, saved, folder, prepared, inputs):
        changed["dataset"] = "data"
    is_a_file_in_both = _sections(then, "dataset_val") and _sections(now, "dataset_val")
    if is_a_file_in_both and _has_other_data("dataset_val", then, now, saved, folder, prepared, inputs):
        changed["dataset_val"] = "data"
    if _held_out(then) != _held_out(now):  # rows would move between training and validation
        changed["dataset_val"] = "data"
    for key, digest in inputs.items():
        if not key.startswith("dataset") and _is_other_model(key, digest, then, now, saved, prepared.job):
            changed[key] = "model"
    return changed


def require_allowed(changed: dict[str, Change], config: Config, checkpoint: Path) -> None:
    kinds = sorted(set(changed.values()))
    if refused := [key for key, kind in changed.items() if kind not in as_list(config.resume_with_changed)]:
        value = kinds[0] if len(kinds) == 1 else f"[{','.join(kinds)}]"
        what = " and ".join(f"the {changed[key]} that {key} names" for key in refused)
        raise UserError(
            f"Since {checkpoint} was saved, {what} changed. To start over, choose a new output_dir and remote_dir, and "
            f"remove resume_from_checkpoint. To resume anyway, add resume_with_changed={value}."
        )


def report_changes(saved: TrainerState, config: Config, batches: Batches, changed: dict[str, Change]) -> bool:
    """Reports every difference from the saved run that changes the result. Returns whether there is one."""
    then, now = (
        _affecting_result(settings) for settings in (_with_defaults(hidden(saved.settings), config), recorded(config))
    )
    is_extended = saved.step == saved.total_steps < batches.total_steps
    keys = [key for key in now if key in then and not (is_extended and key in ("epochs", "max_steps"))]
    changes = [line for key in keys for line in _differences(key, then[key], now[key])]
    if is_extended:
        factor = lr_factor(config.lr_scheduler, saved.step + 1, batches.total_steps)
        log.info(
            f"Extending the run from {saved.step:,} to {batches.total_steps:,} steps. The learning rate follows the "
            f"schedule of the longer run, so it goes on at {factor:.0%} of its peak."
        )
    elif saved.total_steps != batches.total_steps:
        changes.append(f"the number of steps ({saved.total_steps} then, {batches.total_steps} now)")
    if "dataset" in changed:
        changes.append("the training data")
    elif saved.data and saved.data != batches.fingerprint:
        changes.append("the training data's tokens")
    changes += [f"the {kind} that {key} names" for key, kind in changed.items() if key != "dataset"]
    if changes:
        log.warning(f"This will not repeat the saved run exactly, since these changed: {'; '.join(changes)}.")
    return is_extended or bool(changes)


def recorded(config: Config) -> dict[str, Any]:
    """Returns the config's values in the form that `state.json` stores."""
    return json.loads(json.dumps(hidden(unstructure(config)), default=str))


def _has_other_data(
    key: str,
    then: dict[str, Any],
    now: dict[str, Any],
    saved: TrainerState,
    folder: Path,
    prepared: Prepared,
    inputs: dict[str, str],
) -> bool:
    if saved.inputs.get(f"{key} samples", "") == inputs.get(f"{key} samples"):
        return False
    if not saved.inputs and key == "dataset" and older_checkpoints.has_same_tokens(saved, prepared):
        return False
    old, new = _sections(then, key), _sections(now, key)
    if len(old) != len(new):
        return True
    pairs = list(zip(old, new, strict=True))
    default = unstructure(DatasetSection(source=""))
    if any(a.get(name, default[name]) != b[name] for a, b in pairs for name in _READING_KEYS):
        return True
    if key in saved.inputs:
        return saved.inputs[key] != inputs[key]
    dataset = prepared.data.train if key == "dataset" else prepared.data.validation
    assert dataset is not None
    for (a, b), part in zip(pairs, dataset.parts, strict=True):
        if older_checkpoints.is_other_source(a.get("source"), b["source"], part):
            return True
    return key == "dataset" and older_checkpoints.has_other_rows(saved, folder, prepared)


def _held_out(settings: dict[str, Any]) -> tuple[float, int] | None:
    """Returns the fraction and the seed that choose the validation rows, or None if no rows are held out."""
    fraction = settings.get("dataset_val")
    return (fraction, settings["seed"]) if isinstance(fraction, float) else None


def _is_other_model(
    key: str, digest: str, then: dict[str, Any], now: dict[str, Any], saved: TrainerState, job: Job
) -> bool:
    if key in saved.inputs:
        return saved.inputs[key] != digest
    revision_keys = {"model": "model_revision", **dict(job.method.frozen_models.values())}
    revisions = {_at(settings, revision_keys.get(key, "")) for settings in (then, now)} - {None}
    return len(revisions) > 1 or older_checkpoints.is_other_model(_at(then, key), _at(now, key), digest)


def _sections(settings: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [section for section in as_list(settings.get(key)) if isinstance(section, dict)]


def _at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _with_defaults(saved: Any, section: Any) -> Any:
    """Returns the saved values, plus defaults for the keys that did not exist in the release that saved them."""
    if not (isinstance(saved, dict) and field_types(type(section))) or COMPONENT_KEY in saved:
        return saved
    filled = {}
    for field in fields(section):
        if field.name in saved:
            filled[field.name] = _with_defaults(saved[field.name], getattr(section, field.name))
        elif (default := field.default_factory() if callable(field.default_factory) else field.default) is not MISSING:
            filled[field.name] = unstructure(default)
    return filled


def _affecting_result(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that affect the result by more than rounding."""
    settings = copy.deepcopy(settings)
    lora = settings["lora"] if isinstance(settings.get("lora"), dict) else {}
    lora.pop("merge", None)
    if isinstance(vision := settings.get("vision"), dict):
        settings["vision"] = {key: value for key, value in vision.items() if key not in ("cache_gib", "fetch_urls")}
    # The split into passes decides which samples share a sequence under `concat`, and which noise dropout draws.
    if settings.get("packing") != "concat" and not lora.get("dropout"):
        settings |= {"packing": "auto", "tokens_per_pass": "auto"}
    for section in (*_sections(settings, "dataset"), *_sections(settings, "dataset_val")):
        for key in ("source", "image_folder", "on_bad_row", "max_lost_share", *_READING_KEYS):  # see `changed_inputs`
            section.pop(key, None)
    return {key: value for key, value in settings.items() if key not in _DO_NOT_AFFECT_RESULT}


def _differences(key: str, then: Any, now: Any) -> list[str]:
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now) and dict in map(type, now):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if isinstance(then, dict) and isinstance(now, dict):
        return [line for name in then | now for line in _differences(f"{key}.{name}", then.get(name), now.get(name))]
    return [] if then == now else [f"{key} ({str(then)[:60]} then, {str(now)[:60]} now)"]
