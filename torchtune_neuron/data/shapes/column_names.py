"""Normalises column names, and writes the command-line overrides that error messages suggest."""

import re
import shlex


def plain_name(name: str) -> str:
    """Returns the name in lower case, with underscores in place of spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def overrides(section: str, **values: str) -> str:
    """Returns `section.role=value` for each value, quoted for a shell."""
    return " ".join(f"{shlex.quote(f'{section}.{role}')}={shlex.quote(value)}" for role, value in values.items())


def ignore_override(key: str, name: str) -> str:
    """Returns the override that ignores a column. `key` is the dataset's key in the config, such as `dataset_val`."""
    return overrides(f"{key}.columns", **{re.sub(r"\s+", "_", name.strip()): ""})
