"""Loads a typed config from a YAML file and `key=value` overrides."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torchtune_neuron.config import torchtune
from torchtune_neuron.config.component import check_later_import
from torchtune_neuron.config.method_configs import DistillConfig, DPOConfig, GRPOConfig, KTOConfig, RewardModelConfig
from torchtune_neuron.config.named_code import check_code_name
from torchtune_neuron.config.overrides import apply_overrides, set_values
from torchtune_neuron.config.schema import Config, DistributedConfig, as_list
from torchtune_neuron.config.typed import structure
from torchtune_neuron.config.yaml_files import escaped, is_saved, read_yaml, resolved
from torchtune_neuron.utils.catalog import CONFIGS
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.redaction import HIDDEN, is_placeholder, texts_in

AnyConfig = TypeVar("AnyConfig", bound=Config)


def load_config(schema: type[AnyConfig], file: str | None = None, overrides: Sequence[str] = ()) -> AnyConfig:
    """Reads a config and applies overrides. `file` is a path or a built-in name, and may be a torchtune config."""
    config = _typed(schema, file, *read_config(schema, file, overrides))
    check_named_code(config)
    return config


def config_from_python(schema: type[AnyConfig], file: str | None, settings: Mapping[str, Any]) -> AnyConfig:
    """Like `load_config`, with Python values in place of overrides."""
    return _typed(schema, file, *read_config(schema, file, [], values=python_values(settings)))


def typed_config(schema: type[AnyConfig], asked: dict[str, Any]) -> AnyConfig:
    """Returns a new config with values that `read_config` returned."""
    return _typed(schema, None, copy.deepcopy(asked), [])


def python_values(value: Any, key: str = "") -> Any:
    """Converts Python values to those of a config file. Any `${reference}` in a string is escaped, not resolved."""
    if isinstance(value, Mapping):
        return {name: python_values(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [python_values(item, key) for item in value]
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if hasattr(value, "tolist"):  # NumPy's numbers
        return python_values(value.tolist(), key)
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{key} must be text, a number, a list or a dict, not {type(value).__name__}.")
    return escaped(value)


def _typed(schema: type[AnyConfig], file: str | None, asked: dict[str, Any], notes: list[str]) -> AnyConfig:
    for note in notes:
        log.info(note)
    values = resolved(asked)
    _refuse_placeholders(file, asked)
    config = structure(values, schema)
    config.asked = asked
    return config


def check_named_code(config: Config) -> None:
    """Checks the keys that name code without a `_component_`. Imports nothing from outside torch and this package."""
    for path in config.modules.values():
        check_later_import(path, "modules")
    if not isinstance(config, GRPOConfig):
        return
    for name in as_list(config.grpo.rewards):
        if not name.startswith(("model:", "regex:")):
            check_code_name(name, "grpo.rewards")
    if agent := config.grpo.agent:
        for name in agent.tools:
            check_code_name(name, "grpo.tools")
        for _, name in agent.environments:
            check_code_name(name, "grpo.environment")


def read_config(
    schema: type[Config],
    file: str | None,
    overrides: Sequence[str],
    devices: int | None = None,
    values: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], list[str]]:
    """Returns the user's values, not yet typed or resolved, and any notes on translating them from torchtune."""
    given, alias = values or {}, torchtune.config_alias(file) if file else None
    asked = read_yaml(CONFIGS.find(alias.name if alias else file)) if file else {}
    notes: list[str] = []
    if alias or torchtune.is_torchtune_config(asked):
        devices = devices or int(os.environ.get("WORLD_SIZE", 1))
        asked, overrides, notes = torchtune.translate(str(file), asked, overrides, alias, schema, devices)
    apply_overrides(asked, overrides, schema)
    set_values(asked, given, schema)
    return asked, notes


# By the config section that selects the schema. The section's name is also the recipe's name.
SCHEMAS: dict[str, type[Config]] = {
    "dpo": DPOConfig, "distill": DistillConfig, "grpo": GRPOConfig, "kto": KTOConfig, "reward_model": RewardModelConfig,
}  # fmt: skip


def built_in_schema(file: str | None, overrides: Sequence[str]) -> type[Config]:
    """Detects from a config's sections which built-in recipe it is for, and returns that recipe's schema."""
    keys = read_config(DistributedConfig, file, overrides)[0]
    return next((schema for section, schema in SCHEMAS.items() if section in keys), DistributedConfig)


def _refuse_placeholders(file: str | None, asked: dict[str, Any]) -> None:
    """Refuses a saved config whose secrets have not been given again."""
    doubtful = {path: text for path, text in texts_in(asked) if HIDDEN in text}
    saved = set()
    if doubtful and file and not torchtune.config_alias(file) and is_saved(source := CONFIGS.find(file)):
        saved = {text for _, text in texts_in(read_yaml(source)) if "</hidden>" not in text}
    keys = [".".join(map(str, path)) for path, text in doubtful.items() if text in saved or is_placeholder(path, text)]
    if keys:
        raise UserError(
            f"{file or 'The config'} has {HIDDEN} in place of a secret in {', '.join(keys)}, since secrets are not "
            f"saved. Give the full value again, as in {keys[0]}=VALUE or '{keys[0]}=${{oc.env:NAME}}'."
        )
