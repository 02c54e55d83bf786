"""Failures that are reported in one message, without a traceback."""

import difflib
import re
from collections.abc import Iterable

from torchtune_neuron.utils.redaction import hide

# Control characters other than tab and newline, and surrogates, which UTF-8 cannot encode.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff"
_LAYOUT = r"\u2028-\u202e\u2066-\u2069"  # these break a line, or reorder the text after them


def printable(text: str, *, one_line: bool = False, keep_layout: bool = False) -> str:
    """Escapes the characters that a terminal would act on, so that ESC is printed as `\\x1b`.

    Tabs and newlines stay, unless `one_line` is set, as for a table cell. `keep_layout` keeps Unicode's direction
    marks, for a document that may be redirected to a file.
    """
    unsafe = _CONTROLS + ("" if keep_layout else _LAYOUT) + (r"\t\n" if one_line else "")
    return re.sub(f"[{unsafe}]", lambda match: match.group().encode("unicode_escape").decode(), text)


class TuneError(Exception):
    """A failure whose message is a complete explanation, so that no traceback is printed."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(printable(hide(message)))


class UserError(TuneError, ValueError):
    """A mistake in the input. The message names the file, row or key, and the remedy."""

    exit_status = 2


class HubError(UserError):
    """The Hub did not serve a model or a dataset."""


class DatasetHubError(HubError):
    """The Hub did not serve a dataset."""


class DamagedFileError(UserError):
    """A file is missing or truncated. `fault` is the message without the remedy, for a caller that has a better one."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(f"{fault} {remedy}".strip())
        self.fault = fault


class Stopped(TuneError):
    """A signal stopped the run, which shut down cleanly."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the choice nearest to `word`, or lists all choices if none is near."""
    spelled = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), spelled, n=1)
    return f"Did you mean '{spelled[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(spelled.values())}."
