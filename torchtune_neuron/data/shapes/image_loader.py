"""Loads an image from whatever a row gives for it: a path, bytes, an address, or an object that holds one of these."""

import os
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from torchtune_neuron.data.readers.image_files import Stamp, stamp_of
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes import spellings
from torchtune_neuron.data.shapes.cells import fields_of, is_blank, shown
from torchtune_neuron.images import BadImage, ImageSource
from torchtune_neuron.images.web import download, is_web_address, without_credentials

_BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|SUkqA|TU0AK|Qk)[\w+/\s-]{60}")  # each format's first bytes


class WebAddress(BadRow):
    """The row gives an image as a web address, and nobody has asked for downloads."""


class ImageLoader:
    def __init__(self, *, fetches_urls: bool = False, on_file: Callable[[Path, Stamp], None] | None = None) -> None:
        """`on_file` is told of each file before it is read, even of one that is missing or broken."""
        self._fetches_urls, self.on_file = fetches_urls, on_file
        # Several rows often share an image. Only a download keeps its bytes.
        self._from_file = lru_cache(maxsize=1 << 14)(lambda path, stamp: ImageSource.from_path(path))
        self._download = lru_cache(maxsize=8)(download)

    def load(self, given: Any, folder: Path | None) -> ImageSource:
        """Raises `BadRow`. A path is relative to `folder`; if that is None, no local file is read."""
        try:
            return self._load(given, folder, "the image")
        except BadImage as problem:
            raise BadRow(str(problem)) from None

    def _load(self, given: Any, folder: Path | None, name: str) -> ImageSource:
        import PIL.Image

        if isinstance(given, ImageSource):
            return given
        if isinstance(given, PIL.Image.Image):
            return ImageSource.from_pillow(given, name)
        if isinstance(given, bytes):
            return ImageSource.from_bytes(given, name)
        if isinstance(given, dict) and (inner := reference_in(given)) is not None:
            path = given.get("path")  # beside the bytes, it is only the original's name
            return self._load(inner, folder, Path(path).name[:100] if isinstance(path, str) and path else name)
        if not isinstance(given, str | os.PathLike) or is_blank(given):
            raise BadRow(f"an image must be a path, a data: URL, bytes or a Pillow image, not {shown(given)}")
        text = str(given).strip()
        if text[:5].lower() == "data:":
            return ImageSource.from_data_url(text, name)
        if _BASE64_IMAGE.match(text) and "." not in text:
            return ImageSource.from_data_url(f"data:;base64,{text}", name)
        if is_web_address(text):
            if not self._fetches_urls:
                raise WebAddress(f"an image is at {without_credentials(text)}, and no web address is fetched unasked")
            return self._download(text)
        if folder is None:
            raise BadRow(f"the image {shown(text)} is a path, and these rows may name no file on this machine")
        return self._load_file(text, folder)

    def _load_file(self, text: str, folder: Path) -> ImageSource:
        path = path_in(folder, text)
        stamp = stamp_of(path)
        if self.on_file:
            self.on_file(path, stamp)
        return self._from_file(path, stamp)


def path_in(folder: Path, text: str) -> Path:
    """Returns the file that a cell names, as it may be written on any system."""
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    if text.startswith("~/"):
        text = os.path.expanduser(text)
    if not os.path.exists(folder / text):
        # macOS may write an accent as a character of its own, in a file's name or in a cell.
        names = [unicodedata.normalize(form, text.replace("\\", "/")) for form in ("NFC", "NFD")]
        text = next((name for name in names if os.path.exists(folder / name)), names[0])
    return (folder / text).absolute()


def reference_in(holder: dict[Any, Any]) -> Any:
    """Returns what an image's part or cell holds, or None if it only says where an image stands."""
    fields = fields_of(holder)
    return next((fields[key] for key in spellings.IMAGE_REFERENCE_KEYS if not is_blank(fields.get(key))), None)
