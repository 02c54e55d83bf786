"""Limits which tokens a completion may pick, for example to those that a grammar allows."""

from typing import Protocol


class Constraint(Protocol):
    """The state of one completion. Neither method may raise, since other requests share the batch."""

    def allowed(self) -> bytes | None:
        """Returns a bit for each token, lowest bit first, that is set if it may come next. None allows every token."""

    def advance(self, token: int) -> None:
        """Takes in the token that was picked."""
