"""An encoded image: where its bytes are, what they hash to, and its size."""

from __future__ import annotations

import base64
import hashlib
import stat
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes

from torchtune_neuron.images.decoding import BadImage, as_png, checked_size, decode
from torchtune_neuron.utils.files import atomic_file, cache_dir, make_private

if TYPE_CHECKING:
    import PIL.Image

MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class ImageSource:
    """Two sources are equal if their bytes are. Each `from_` method checks the whole image, and raises `BadImage`."""

    digest: str
    width: int  # as a person sees it, after any rotation that the file asks for
    height: int
    name: str = field(compare=False)  # for messages
    location: Path | bytes = field(compare=False, repr=False)

    @classmethod
    def from_path(cls, path: Path | str) -> ImageSource:
        path = Path(path).absolute()
        return replace(cls.from_bytes(read_image_file(path), str(path)), location=path)

    @classmethod
    def from_bytes(cls, content: bytes, name: str = "the image") -> ImageSource:
        if len(content) > MAX_BYTES:
            raise too_many_bytes(name)
        return cls(digest_of(content), *checked_size(content, name), name, content)

    @classmethod
    def from_data_url(cls, url: str, name: str = "the image") -> ImageSource:
        header, _, payload = url.partition(",")
        content = unquote_to_bytes(payload) if "%" in payload else payload.encode(errors="replace")
        if header.lower().endswith(";base64"):
            try:
                content = base64.b64decode(content.translate(bytes.maketrans(b"-_", b"+/")) + b"==")
            except ValueError:
                raise BadImage(f"The data: URL of {name} is not valid base64.") from None
        return cls.from_bytes(content, name)

    @classmethod
    def from_pillow(cls, image: PIL.Image.Image, name: str = "the image") -> ImageSource:
        return cls.from_bytes(as_png(image, name), name)

    @property
    def bytes_held(self) -> int:
        return len(self.location) if isinstance(self.location, bytes) else 0

    def read(self) -> bytes:
        if isinstance(self.location, bytes):
            return self.location
        if digest_of(content := read_image_file(self.location)) != self.digest:
            raise BadImage(f"{self.location} has changed since it was first read. Restore it, or start again.")
        return content

    def open(self) -> PIL.Image.Image:
        """Returns the image upright, on a white ground, in 8-bit RGB."""
        return decode(self.read(), self.name)

    def file(self) -> Path:
        """Returns the image's file. If it has none, one is written to the cache."""
        return self.location if isinstance(self.location, Path) else cached_file(self.location)


def cached_file(content: bytes) -> Path:
    """Returns a file in the cache with this content, and writes it if it is missing or damaged."""
    digest, folder = digest_of(content), cache_dir().absolute() / "images"
    file = folder / digest[:2] / digest
    if not (file.is_file() and file.read_bytes() == content):
        make_private(folder)
        file.parent.mkdir(exist_ok=True)
        with atomic_file(file) as partial:
            partial.write_bytes(content)
    return file


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def read_image_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
            raise BadImage(f"{path} is not a file.")
        if status.st_size > MAX_BYTES:
            raise too_many_bytes(str(path))
        return path.read_bytes()
    except FileNotFoundError:
        raise BadImage(f"{path} does not exist.") from None
    except OSError as error:
        raise BadImage(f"Cannot read {str(path)[:300]}: {error.strerror}.") from None
    except ValueError:
        raise BadImage(f"{str(path)[:80]!r} is not a file name.") from None


def too_many_bytes(name: str) -> BadImage:
    return BadImage(f"{name} is larger than the limit of {MAX_BYTES >> 20} MiB. Shrink it.")
