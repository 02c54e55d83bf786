"""Config files as plain values, within limits."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchtune_neuron.config.references import (
    REFERENCE,
    escaped_text,
    note_environment,
    note_secret_variables,
    without_imports,
)
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_text, require_format
from torchtune_neuron.utils.redaction import KeyPath, is_placeholder, note_secrets

MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_VALUES = 20_000  # with YAML's aliases written out
FORMAT_VERSION = 1
_VERSION_KEY = "format_version"


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB, so it is not a config.")
    text = read_text(path)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` lines.")
        _limit_values(root, path)
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{path} is not a valid config{line}: {cause}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise UserError(f"{path} is not a valid config: {' '.join(str(error).split())}") from None
    require_format({_VERSION_KEY: values.pop(_VERSION_KEY, FORMAT_VERSION)}, FORMAT_VERSION, path)
    return values


def is_saved(path: Path) -> bool:
    """Whether `to_yaml` wrote the file."""
    return any(line.startswith(f"{_VERSION_KEY}:") for line in read_text(path).splitlines())


def resolved(values: dict[str, Any]) -> Any:
    """Returns the values with each `${reference}` replaced by what it refers to."""
    note_secret_variables(values)
    try:
        with without_imports():
            plain = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        is_unset = "Environment variable" in cause
        remedy = "Set it, or give the key another value" if is_unset else "For the plain characters ${, write \\${"
        raise UserError(f"{error.full_key}: {cause}. {remedy}.") from None
    note_environment(values, plain)
    note_secrets(plain)
    return plain


def read_record(path: Path) -> dict[str, Any]:
    """A run's resolved.yaml. It may be someone else's, so no reference is followed; such a value reads as null."""

    def plain(value: Any, keys: KeyPath = ()) -> Any:
        if isinstance(value, dict):
            return {key: plain(item, (*keys, key)) for key, item in value.items()}
        if not isinstance(value, str):
            return [plain(item, keys) for item in value] if isinstance(value, list) else value
        if is_placeholder(keys, value) or any(len(slashes) % 2 == 0 for slashes in REFERENCE.findall(value)):
            return None
        return REFERENCE.sub(lambda match: match[1][: len(match[1]) // 2] + "${", value)

    return plain(read_yaml(path))


def to_yaml(values: dict[str, Any]) -> str:
    """A file that `load_config` reads."""
    return OmegaConf.to_yaml({_VERSION_KEY: FORMAT_VERSION, **values})


def escaped(value: Any) -> Any:
    """Escapes all text, so that none is taken for a `${reference}`."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return escaped_text(value) if isinstance(value, str) else value


def _limit_values(root: yaml.Node, path: Path) -> None:
    waiting = [root]
    for _ in range(MAX_CONFIG_VALUES):
        if not waiting:
            return
        node = waiting.pop()
        if isinstance(node, yaml.CollectionNode):
            waiting += [item[1] if isinstance(item, tuple) else item for item in node.value]
    raise UserError(f"{path} holds more than {MAX_CONFIG_VALUES:,} values, so it is not a config.")
