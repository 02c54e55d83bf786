"""Where the server listens, and who may use it."""

import errno
import ipaddress
import re
import secrets
import socket

from starlette.datastructures import Headers

from torchtune_neuron.serving.refusal import Refusal
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.redaction import note_secrets

KEY_VARIABLE = "TUNE_API_KEY"
_BACKLOG = 2048


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """Takes the port. Clients that connect before the model has loaded wait for it."""
    if key is not None:
        note_secrets({"api_key": key})
        if not re.fullmatch(r"[!-~]+", key):
            raise UserError("The API key must be one word of ASCII letters, digits and punctuation.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f"--host {host!r} is neither an address nor a known name.") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if key is None and not _is_loopback(str(address[0])):
        raise UserError(f"Other machines can reach --host {host}, so it needs an API key. Set {KEY_VARIABLE} to one.")
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Stop the program that has it, or choose another --port.") from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or the small chunks of a stream would wait
    return listener


def require_access(headers: Headers, key: str | None) -> None:
    """Refuses a web page, and a client without the key.

    A browser sends `Origin` with every POST. A page that points its own name at the loopback address sends none with a
    GET, but its name is then in `Host`.
    """
    if "origin" in headers or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise Refusal("A web page may not use this server. Call it from your application's own server.", status=403)
    if key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
            raise Refusal("The API key is missing or wrong.", status=401, code="invalid_api_key")
    elif not _is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
        raise Refusal(
            f"Without an API key, this server answers only as localhost or 127.0.0.1. Set {KEY_VARIABLE} to use "
            "another name.",
            status=403,
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
