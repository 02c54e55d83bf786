"""Failures that are told in one message, without a traceback."""

import difflib
from collections.abc import Iterable

from torchtune_neuron.redaction import hide


class TuneError(Exception):
    """A failure whose message says all there is to say."""

    exit_status = 1

    def __init__(self, message: str) -> None:
        super().__init__(hide(message))


class UserError(TuneError, ValueError):
    """A mistake in the input. The message names the file, row or key, and the remedy."""

    exit_status = 2


class HubError(UserError):
    """The Hub did not serve a model or a dataset."""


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
