"""Reads and writes config files as plain values, and limits their size."""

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
MAX_CONFIG_VALUES = 20_000  # counted with YAML aliases expanded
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
            raise UserError(f"{path} must contain `key: value` lines.")
        _limit_values(root, path)
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:  # its message quotes the line, which may contain a secret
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
        if _is_unset_variable(error):
            remedy = "Set it, or give the key another value"
        else:
            remedy = "To write the literal characters ${, use \\${"
        raise UserError(f"{error.full_key}: {cause}. {remedy}.") from None
    note_environment(values, plain)
    note_secrets(plain)
    return plain


def _is_unset_variable(error: BaseException | None) -> bool:
    """Whether an OmegaConf error started as the plain KeyError that `oc.env` raises for a variable that is not set."""
    while error is not None and type(error) is not KeyError:
        error = error.__context__
    return error is not None


def read_record(path: Path) -> dict[str, Any]:
    """Reads a run's resolved.yaml. The file may be untrusted, so a value with a reference is read as null."""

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
    """Returns the text of a file that `load_config` can read."""
    return OmegaConf.to_yaml({_VERSION_KEY: FORMAT_VERSION, **values})


def escaped(value: Any) -> Any:
    """Escapes every string, so that none is read as a `${reference}`."""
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
    raise UserError(f"{path} contains more than {MAX_CONFIG_VALUES:,} values, so it is not a config.")
