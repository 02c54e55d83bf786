"""An error to send to a client, in OpenAI's format."""

from typing import Any

from torchtune_neuron.utils.errors import printable
from torchtune_neuron.utils.redaction import hide

_MOST_CHARACTERS = 1000  # a message may quote the request


class Refusal(Exception):
    """Clients retry after status 429 or 5xx, so a request that can never succeed must get another."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(printable(hide(message[:_MOST_CHARACTERS])))
        self.param, self.status, self.code = param and param[:_MOST_CHARACTERS], status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
