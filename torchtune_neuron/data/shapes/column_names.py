"""How columns' names are compared, and how a message spells the override that maps or ignores one."""

import re
import shlex


def plain_name(name: str) -> str:
    """A name in lower case, with underscores for its spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def overrides(section: str, **values: str) -> str:
    """Overrides under a dotted key, quoted for a shell."""
    return " ".join(f"{shlex.quote(f'{section}.{role}')}={shlex.quote(value)}" for role, value in values.items())


def ignoring(key: str, name: str) -> str:
    """The override that ignores a column on purpose. `key` is its dataset's, such as `dataset_val`."""
    return overrides(f"{key}.columns", **{re.sub(r"\s+", "_", name.strip()): ""})
