"""Keeps a config's tokens, keys and passwords out of every file and log.

A secret is recognized by the name of its key, by its form, or by coming from the environment. A text that was built
from the environment is recorded as it was written, with its references. The process also remembers each secret that it
has seen, so that the secret is hidden in any message that quotes it.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

HIDDEN = "<hidden>"

_NAMES_A_SECRET = re.compile(
    r"(.*(api|access|secret|private|account|licen[cs]e)key|(.*(hf|hub|api|auth|access|bearer|session))?token"
    r"|.*(secret|password|passwd|passphrase|credentials?|authorization)|auth|key|pass|pwd?)"
)
_MAY_NAME_A_SECRET = re.compile(r".*(key|token|auth|cookie)")  # also matches harmless `sort_key` and `eos_token`
_SECRET_VARIABLE = re.compile(r"SECRET|PASSW|(^|_)(PASS|PW|PWD|PIN)(_?\d*)$|(API|ACCESS)_?(KEY|TOKEN)", re.IGNORECASE)
_LOOKS_RANDOM = re.compile(r"(?=.*[\d-])[\w./+=:-]{12,}")
_PLAIN_WORDS = re.compile(r"[A-Za-z_ ]{0,15}|<.*>")
_EXAMPLE = re.compile(  # placeholders that documentation uses for a secret, such as YOUR_KEY
    r"[<{\[$%*.].*|[A-Z_]+|(?i:x+|(your|my|the|example)[_-].*|(your|my)?(pass(word|wd)?|pwd?|secret|token|key))"
)
_BY_FORM = re.compile(
    r"(?<=://)[^\s/@:]*:(?P<password>[^\s/]+)@|(?<=://)(?P<user>[\w-]{20,})@"
    r"|[?&;](?P<name>[\w-]{0,30}(?i:token|key|secret|password|passwd|pwd|signature|sig))=(?P<query>[^\s&;'\"]+)"
    r"|\b(?P<token>hf_[A-Za-z0-9]{20,}|sk-(?=[\w-]*[\dA-Z]|\w{20})[\w-]{20,}|gh[pous]_\w{20,}|github_pat_\w{20,}"
    r"|AKIA[A-Z0-9]{16}\b|AIza[\w-]{35}|xox[abps]-[\w-]{20,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----\s*(?P<private_key>[A-Za-z0-9+/=\s]{40,})"
)
_FORMS = {
    "password": "a password in a URL",
    "user": "a token in a URL",
    "query": "a key, token or password in a URL",
    "token": "an access token or API key",
    "private_key": "a private key",
}
_IN_A_SECRETS_PLACE = re.compile(rf"^{HIDDEN}$|={HIDDEN}|{HIDDEN}@")
_WITH_DEFAULT = re.compile(r"\$\{\s*oc\.env:\s*(\w+)\s*,\s*(?!null\s*\}|''|\"\")[^${}\s][^${}]*\}")
_PROSE_KEYS = {"system_prompt", "new_system_prompt", "format", "chat_template", "chat_template_kwargs"}
_SHORTEST = 8  # a shorter value would be found inside other words by chance
_SHORTEST_WORD = 4  # and a value shorter than this would match a whole word by chance
_SHORTEST_DISTINCT = 6

KeyPath = tuple[str | int, ...]  # the keys and list indices that lead to a value


class _Known(NamedTuple):
    placeholder: str
    source: str | None  # the key or variable that marks it as secret; None for other text from the environment


class _Reference(NamedTuple):
    written: str
    source: str | None


_known: dict[str, _Known] = {}  # by the value
_references: dict[tuple[str, str], _Reference] = {}  # by the key, or "" for any key, and the text


def is_secret_variable(name: str, value: str) -> bool:
    """Whether an environment variable's name marks its value as a secret."""
    if os.path.isabs(value) and os.path.exists(value):  # such as PWD, or the path of a credentials file
        return False
    if _SECRET_VARIABLE.search(name) or _NAMES_A_SECRET.fullmatch(_plain(name)):
        return True
    return bool(_MAY_NAME_A_SECRET.fullmatch(_plain(name))) and not _PLAIN_WORDS.fullmatch(value)


def holds_secret_value(key: str, text: str, value: str) -> bool:
    """Whether `value`, a part of the key's text, is in a secret's position: under a secret's key, or in a URL."""
    return _is_secret(key, text) or any(value == secret for _, secret in _by_form(text, is_prose=False))


def note_variable(name: str, value: str, *, is_secret: bool) -> None:
    """Remembers a value from the environment, for the messages that may quote it."""
    if is_secret or value not in _known:
        _known[value] = _Known(f"${{oc.env:{name}}}", f"the environment variable {name}" if is_secret else None)


def note_reference(key: str, texts: Iterable[str], written: str, secret_variable: str | None) -> None:
    """Remembers how a text from the environment was written. An empty `key` matches any key."""
    for text in texts:
        _references[key, text] = _Reference(written, secret_variable and f"the environment variable {secret_variable}")


def note_secrets(values: Any) -> None:
    for path, text in texts_in(values):
        key = key_of(path)
        found = [text] if _is_secret(key, text) else [secret for _, secret in _by_form(text, _is_prose(path))]
        for secret in filter(_is_new, found):
            if secret not in _known or not _known[secret].source:
                _known[secret] = _Known(_known[secret].placeholder if secret in _known else HIDDEN, f"the key {key}")


def secret_in(text: str) -> str | None:
    """Returns why a prompt may not be saved with a model, such as "it contains a password in a URL", or None."""
    if found := _by_form(text, is_prose=True):
        return f"it contains {_FORMS[found[0][0]]}"
    sources = [reference.source for (_, resolved), reference in _references.items() if resolved == text]
    sources += [known.source for value, known in _known.items() if _is_distinct(value) and _finder(value).search(text)]
    sources += [
        f"the environment variable {name}"
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST and value in text and _is_distinct(value) and is_secret_variable(name, value)
    ]
    return next((f"it contains a secret from {source}" for source in sources if source), None)


def hide(text: str) -> str:
    """Replaces the secrets in a log line or a message."""
    for (key, resolved), reference in _references.items():
        if not key and len(resolved) >= _SHORTEST:
            text = text.replace(resolved, reference.written)
    quotable = (value for value, known in _known.items() if known.source or len(value) >= _SHORTEST_DISTINCT)
    return _without_secrets(text, quotable, is_prose=False)


def hidden(values: Any) -> Any:
    """Returns a copy of a config's values that is safe to save. Text from the environment keeps its references."""
    note_secrets(values)
    return _hidden(values, ())


def is_placeholder(path: KeyPath, text: str) -> bool:
    """Whether `hidden` has certainly removed a secret from a text. In a prompt, the user may have typed `<hidden>`."""
    return bool(_IN_A_SECRETS_PLACE.search(text)) if _is_prose(path) else HIDDEN in text


def texts_in(values: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(values, dict):
        for name, item in values.items():
            yield from texts_in(item, (*path, str(name)))
    elif isinstance(values, list):
        for index, item in enumerate(values):
            yield from texts_in(item, (*path, index))
    elif isinstance(values, str):
        yield path, values


def key_of(path: KeyPath) -> str:
    """Returns the innermost key of a path. For an entry of a list, that is the list's key."""
    return next((name for name in reversed(path) if isinstance(name, str)), "")


def _hidden(values: Any, path: KeyPath) -> Any:
    if isinstance(values, dict):
        return {name: _hidden(item, (*path, str(name))) for name, item in values.items()}
    if isinstance(values, list):
        return [_hidden(item, path) for item in values]
    key = key_of(path)
    if type(values) is int and _NAMES_A_SECRET.fullmatch(_plain(key)) and "pass" in key.lower():
        return HIDDEN
    if not isinstance(values, str):
        return values
    reference = _references.get((key, values)) or _references.get(("", values))
    text = _WITH_DEFAULT.sub(_without_secret_default, reference.written if reference else values)
    if _is_secret(key, text) and _is_new(text):
        return HIDDEN
    copied = (value for value, known in _known.items() if known.source and _is_distinct(value))
    return _without_secrets(text, copied, _is_prose(path))


def _without_secrets(text: str, known: Iterable[str], is_prose: bool) -> str:
    present = (value for value in known if len(value) >= _SHORTEST_WORD and value in text)
    for value in sorted(present, key=len)[::-1]:  # longest first, since one secret may contain another
        text = _known[value].placeholder.join(_finder(value).split(text))

    def without_secret(match: re.Match[str]) -> str:
        if not _is_real(match, is_prose):
            return match.group()
        start, end = match.span(str(match.lastgroup))
        return text[match.start() : start] + HIDDEN + text[end : match.end()]

    return _BY_FORM.sub(without_secret, text)


def _without_secret_default(match: re.Match[str]) -> str:
    default = match.group().partition(",")[2][:-1].strip()
    return f"${{oc.env:{match[1]}}}" if is_secret_variable(match[1], default) else match.group()


def _finder(value: str) -> re.Pattern[str]:
    return re.compile(re.escape(value) if len(value) >= _SHORTEST else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])")


def _by_form(text: str, is_prose: bool) -> list[tuple[str, str]]:
    """Returns the form and the text of each secret that is recognizable by its form."""
    matches = (match for match in _BY_FORM.finditer(text) if _is_real(match, is_prose))
    return [(str(match.lastgroup), match[str(match.lastgroup)]) for match in matches]


def _is_real(match: re.Match[str], is_prose: bool) -> bool:
    """Whether a match is a real secret. A prompt may describe an API, so prose needs stronger evidence."""
    value, name = match[str(match.lastgroup)], _plain(match["name"] or "")
    if not _is_new(value) or (is_prose and _EXAMPLE.fullmatch(value.rstrip(".,)`"))):
        return False
    if not name:
        return True
    is_random = any(re.search(r"\d", run) and not run.isdigit() for run in re.findall(r"[A-Za-z0-9]{12,}", value))
    is_named = bool(_NAMES_A_SECRET.fullmatch(name)) or name.endswith(("sig", "signature"))
    if is_prose:
        return is_random or (is_named and name not in ("key", "token", "sig") and _is_distinct(value.rstrip(".,)`")))
    return is_named or is_random or bool(_LOOKS_RANDOM.fullmatch(value))


def _is_secret(key: str, text: str) -> bool:
    name = _plain(key)
    return bool(text and _NAMES_A_SECRET.fullmatch(name)) or bool(
        _MAY_NAME_A_SECRET.fullmatch(name) and _LOOKS_RANDOM.fullmatch(text)
    )


def _is_distinct(value: str) -> bool:
    """Whether a value is unlikely to appear in other text by chance. The password `admin` is not distinct."""
    return len(value) >= _SHORTEST_DISTINCT and not _PLAIN_WORDS.fullmatch(value)


def _is_new(text: str) -> bool:
    """Whether a text is anything other than the placeholder or reference that replaces a secret."""
    return text != HIDDEN and not re.fullmatch(r"[\w ]{0,8}(:?\$\{[\w.:]+(,\s*(null|''|\"\"))?\})+", text)


def _is_prose(path: KeyPath) -> bool:
    return not _PROSE_KEYS.isdisjoint(path)


def _plain(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())
