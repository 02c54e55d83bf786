"""Downloads an image. Callers do so only if the user has asked for it."""

import time
import urllib.request
from http.client import HTTPException
from urllib.parse import urlsplit

from torchtune_neuron.images.decoding import BadImage
from torchtune_neuron.images.source import MAX_BYTES, ImageSource, too_many_bytes

_SILENCE_SECONDS, _TOTAL_SECONDS = 30, 120


def is_web_address(text: str) -> bool:
    return text[:8].lower().startswith(("http://", "https://"))


def without_credentials(url: str) -> str:
    """Returns an address to show in messages. Its user name and its query may hold a key."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "the web address"
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path[:200]}"


def download(url: str) -> ImageSource:
    name, content, deadline = without_credentials(url), bytearray(), time.monotonic() + _TOTAL_SECONDS
    try:
        with _opener().open(url.replace(" ", "%20"), timeout=_SILENCE_SECONDS) as response:
            while block := response.read1(1 << 20):
                content += block
                if len(content) > MAX_BYTES:
                    raise too_many_bytes(name)
                if time.monotonic() > deadline:
                    raise BadImage(f"{name} did not arrive within {_TOTAL_SECONDS} seconds.")
    except BadImage:
        raise
    except OSError as error:
        raise BadImage(f"Cannot download {name}: {error}.") from None
    except (HTTPException, ValueError) as error:  # their messages quote the whole address
        raise BadImage(f"Cannot download {name}: {type(error).__name__}.") from None
    return ImageSource.from_bytes(bytes(content), name)


def _opener() -> urllib.request.OpenerDirector:
    """Returns an opener for HTTP and HTTPS alone, so that a redirect cannot lead to another scheme."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.UnknownHandler(),
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPRedirectHandler(),
        urllib.request.HTTPErrorProcessor(),
    ):
        opener.add_handler(handler)
    opener.addheaders = [("User-Agent", "torchtune-neuron")]
    return opener
