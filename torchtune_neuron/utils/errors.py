"""Failures that are told in one message, without a traceback."""

import difflib
import re
from collections.abc import Iterable

from torchtune_neuron.utils.redaction import hide

_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff"  # all but the tab and the newline; and what UTF-8 cannot hold
_LAYOUT = r"\u2028-\u202e\u2066-\u2069"  # these break a line, or reorder the text after them


def printable(text: str, *, one_line: bool = False, keep_layout: bool = False) -> str:
    """Spells out the characters that a terminal would act on, so that an escape reads `\\x1b`.

    Tabs and newlines stay, unless the text must be `one_line`, as a table's cell must. `keep_layout` keeps Unicode's
    marks of direction, for a document that may be redirected to a file.
    """
    unsafe = _CONTROLS + ("" if keep_layout else _LAYOUT) + (r"\t\n" if one_line else "")
    return re.sub(f"[{unsafe}]", lambda match: match.group().encode("unicode_escape").decode(), text)


class TuneError(Exception):
    """A failure whose message says all there is to say."""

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
    """A file is missing or cut short. `fault` says so without the remedy, for a caller that knows a better one."""

    def __init__(self, fault: str, remedy: str = "") -> None:
        super().__init__(f"{fault} {remedy}".strip())
        self.fault = fault


class Stopped(TuneError):
    """A signal ended the run, in good order."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice nearest to `word`, or with all of them when none is near."""
    spelled = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), spelled, n=1)
    return f"Did you mean '{spelled[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(spelled.values())}."
