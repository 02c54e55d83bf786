"""Refuses schemas that would take llguidance too long to compile, or too much memory or stack."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from torchtune_neuron.serving import limits
from torchtune_neuron.serving.refusal import Refusal


def require_within_limits(schemas: Sequence[dict[str, Any]]) -> None:
    """`schemas` are all that one grammar enforces."""
    if any(len(json.dumps(schema)) > limits.SCHEMA_BYTES for schema in schemas):
        raise Refusal(f"A schema is larger than the limit of {limits.SCHEMA_BYTES:,} bytes.")
    objects = list(_objects_in(list(schemas)))
    if len(objects) > limits.SCHEMA_OBJECTS:
        raise Refusal(f"The schemas to enforce have more than the limit of {limits.SCHEMA_OBJECTS:,} objects.")
    patterns = []
    for each in objects:
        if isinstance(reference := each.get("$ref"), str) and not reference.startswith("#"):
            raise Refusal("A $ref in a schema must start with #. No other file or address is opened.")
        if isinstance(each.get("pattern"), str):
            patterns.append(each["pattern"])
        if isinstance(each.get("patternProperties"), dict):
            patterns += each["patternProperties"]
    if len(patterns) > limits.PATTERNS or max(map(len, patterns), default=0) > limits.PATTERN_CHARACTERS:
        raise Refusal(
            f"The schemas to enforce are past the limit of {limits.PATTERNS} patterns, "
            f"of {limits.PATTERN_CHARACTERS:,} characters each."
        )


def _objects_in(value: Any) -> Iterator[Any]:
    """Yields each object. `true` is a schema too, so as the value of a property it counts as an empty one."""
    if isinstance(value, dict):
        yield value
        if isinstance(properties := value.get("properties"), dict):
            yield from ({} for schema in properties.values() if not isinstance(schema, dict))
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(item)
