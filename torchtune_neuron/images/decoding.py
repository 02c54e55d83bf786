"""Decodes an image as a person sees it: upright, on a white ground, in 8-bit RGB."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from torchtune_neuron.utils.errors import UserError

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 128_000_000
# Pillow knows more formats, but for some of them, such as EPS, it starts another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_PHOTOS = ("JPEG", "MPO")  # MPO is a JPEG to which a camera has appended previews or a depth map
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations


class BadImage(UserError):
    """An image that is missing, broken or past a limit."""


def has_image_signature(content: bytes) -> bool:
    import PIL.Image

    PIL.Image.init()
    tests = (PIL.Image.OPEN[kind][1] for kind in _FORMATS if kind in PIL.Image.OPEN)
    return any(accepts and accepts(content[:16]) for accepts in tests)


def checked_size(content: bytes, name: str) -> tuple[int, int]:
    """Returns the upright width and height. It decodes the whole file, since a truncated one has a good header."""
    from PIL.ExifTags import Base as ExifTag

    with _opened(content, name) as image:
        if image.format not in _PHOTOS:
            return as_seen(image, name).size
        width, height = image.size
        image.draft(None, (1, 1))  # reads every block, at an eighth of the size
        image.load()
        return (height, width) if image.getexif().get(ExifTag.Orientation) in _QUARTER_TURNS else (width, height)


def decode(content: bytes, name: str) -> PIL.Image.Image:
    with _opened(content, name) as image:
        return as_seen(image, name)


def as_png(image: PIL.Image.Image, name: str) -> bytes:
    """Encodes what a person sees of a Pillow image, without loss or metadata."""
    _require_within_limit(image, name)
    with _decoding(name):
        seen = as_seen(image, name)
        seen.info.clear()
        seen.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def as_seen(image: PIL.Image.Image, name: str) -> PIL.Image.Image:
    import PIL.Image
    import PIL.ImageOps

    image = PIL.ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image, name)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: PIL.Image.Image, name: str) -> PIL.Image.Image:
    """Scales deep grey levels. Pillow's own conversion clips them at 255, which turns a scan into a white page."""
    import PIL.Image

    levels = np.asarray(image)
    darkest, lightest = levels.min(), levels.max()
    if image.mode.startswith("I;16"):
        white = 65535
    else:  # 32-bit integers and floats state no range
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((level for level in usual if lightest <= level), 0)
    if not (white and darkest >= 0):
        raise BadImage(f"{name} has grey levels from {darkest:g} to {lightest:g}. Save it with 8 or 16 bits.")
    grey = np.rint(levels * np.float32(255 / white)).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return PIL.Image.fromarray(grey)


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[PIL.Image.Image]:
    import PIL.Image

    PIL.Image.init()
    formats = [kind for kind in _FORMATS if kind in PIL.Image.OPEN]
    if content[4:12] in (b"ftypheic", b"ftypheix"):
        raise BadImage(f"{name} is a HEIC photo, which Pillow cannot read. Save it as JPEG.")
    with _decoding(name), PIL.Image.open(io.BytesIO(content), formats=formats) as image:
        _require_within_limit(image, name)
        if image.format not in _PHOTOS and getattr(image, "is_animated", False):
            raise BadImage(f"{name} has several pages or frames. Save each one that you need as an image of its own.")
        yield image


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    import PIL.Image

    try:
        with warnings.catch_warnings(action="ignore"):  # about odd metadata, and a size limit that is lower than ours
            yield
    except (BadImage, MemoryError):
        raise
    except PIL.Image.DecompressionBombError:
        raise BadImage(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink it.") from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"{name} is not an image in a known format: {', '.join(_FORMATS)}.") from None
    except Exception as error:  # a decoder can raise anything
        raise BadImage(f"{name} is damaged or incomplete ({error}). Copy or save it again.") from None


def _require_within_limit(image: PIL.Image.Image, name: str) -> None:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise BadImage(f"{name} has {width:,} x {height:,} pixels, more than the limit of {MAX_PIXELS:,}. Shrink it.")
    if not width * height:
        raise BadImage(f"{name} has no pixels.")
