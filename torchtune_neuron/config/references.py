"""Guards a config's `${references}`: they may import nothing, and environment values are kept out of saved files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from omegaconf.basecontainer import BaseContainer

from torchtune_neuron.utils import redaction

REFERENCE = re.compile(r"(?<!\\)(\\*)\$\{")  # an odd number of backslashes makes it plain text
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_WHOLE_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*(\w+)\s*\}")
# Keys whose values are locations, names or one of a few words. A run records them even if they come from a variable.
_PUBLIC = re.compile(
    r"model|tokenizer|dataset(_val)?|source|split|name|init_from|teacher|reference|chat_template(_date)?|path|device"
    r"|dtype|packing|loss|lr|hardware|profile|lr_scheduler|metric_logger|resume_from_checkpoint|.*(dir|files|revision)"
    r"|_component_"
)


class _Text(NamedTuple):
    key: str
    written: str
    resolved: str


def escaped_text(text: str) -> str:
    return REFERENCE.sub(r"\1\1\\${", text)


@contextmanager
def without_imports() -> Iterator[None]:
    """Limits OmegaConf 2.4's `${oc.coerce:TYPE,VALUE}` to plain types, since it would import the module of TYPE.

    The guard wraps the resolver itself, since a reference can assemble the resolver's name from other keys.
    """
    resolvers: dict[str, Any] = BaseContainer._resolvers  # no public call returns a resolver, which we must restore
    if not (coerce := resolvers.get("oc.coerce")):
        yield
        return

    def guarded(config: Any, parent: Any, node: Any, arguments: tuple[Any, ...], *rest: Any) -> Any:
        if not arguments or arguments[0] not in ("bool", "int", "float", "str"):
            raise ValueError("oc.coerce takes only bool, int, float or str, since another type would be imported")
        return coerce(config, parent, node, arguments, *rest)

    resolvers["oc.coerce"] = guarded
    try:
        yield
    finally:
        resolvers["oc.coerce"] = coerce


def note_secret_variables(written: Any) -> None:
    """Registers the secret variables that a config uses. Call it before resolving, since an error may quote one."""
    for name, value in _variables(written).items():
        if redaction.is_secret_variable(name, value):
            redaction.note_variable(name, value, is_secret=True)


def note_environment(written: Any, resolved: Any) -> None:
    """Tells `redaction` what to record in place of each text that contains a variable's value, however short."""
    variables = _variables(written)
    texts = list(_with_references(written, resolved)) if variables else []
    private, secret = {}, set()
    for name, value in variables.items():
        uses = [text for text in texts if _reads(text, name, value)]
        if redaction.is_secret_variable(name, value) or any(
            redaction.holds_secret_value(text.key, text.resolved, value) for text in uses
        ):
            secret.add(name)
        if name in secret or not (os.path.exists(value) or any(_is_public(text, value) for text in uses)):
            private[name] = value
            redaction.note_variable(name, value, is_secret=name in secret)
    for text in texts:
        if used := {name: value for name, value in private.items() if _reads(text, name, value)}:
            # A short value such as `low` may appear under other keys by chance, so it is tied to this key.
            key = text.key if text.resolved in used.values() and len(text.resolved) < 16 else ""
            spellings = (text.resolved, escaped_text(text.resolved))
            redaction.note_reference(key, spellings, _recorded(text, used), min(secret & used.keys(), default=None))


def _variables(written: Any) -> dict[str, str]:
    names = (name for _, text in redaction.texts_in(written) for name in _VARIABLE.findall(text))
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def _with_references(written: Any, resolved: Any, key: str = "") -> Iterator[_Text]:
    if isinstance(written, dict):
        for name, item in written.items():
            yield from _with_references(item, resolved[name], str(name))
    elif isinstance(written, list):
        for item, value in zip(written, resolved, strict=True):
            yield from _with_references(item, value, key)
    elif isinstance(written, str) and any(len(slashes) % 2 == 0 for slashes in REFERENCE.findall(written)):
        for path, text in redaction.texts_in(resolved, (key,)):  # a reference may resolve to a whole section
            yield _Text(redaction.key_of(path), written, text)


def _reads(text: _Text, name: str, value: str) -> bool:
    """Whether a text got a variable's value, either directly or through another key."""
    names = _VARIABLE.findall(text.written)
    return value in text.resolved and (name in names or text.written.count("${") > len(names))


def _is_public(text: _Text, value: str) -> bool:
    """Whether a value is part of a name or a location, and so safe to record. A URL's login and query are not."""
    login_or_query = re.findall(r"(?<=://)[^/]*@|\?.*", text.resolved) if "://" in text.resolved else []
    return bool(_PUBLIC.fullmatch(text.key)) and not any(value in part for part in login_or_query)


def _recorded(text: _Text, variables: dict[str, str]) -> str:
    """Returns the text to record. It refers only to these variables, since other keys may not be saved with it."""
    names = _WHOLE_VARIABLE.findall(text.written)
    if len(names) == text.written.count("${") and variables.keys() >= set(names):
        return text.written
    name_of = {value: name for name, value in variables.items()}
    *pieces, last = re.split(f"({'|'.join(map(re.escape, sorted(name_of, key=len, reverse=True)))})", text.resolved)
    recorded = ""
    for before, value in zip(pieces[::2], pieces[1::2], strict=True):
        slashes = before[len(before.rstrip("\\")) :]  # doubled, or they would escape the reference
        recorded += f"{escaped_text(before)}{slashes}${{oc.env:{name_of[value]}}}"
    return recorded + escaped_text(last)
