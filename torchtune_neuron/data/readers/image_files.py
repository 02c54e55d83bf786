"""Image files that rows refer to: how to recognise one, how to notice that it changed, and how to make one."""

import os
from pathlib import Path
from typing import Any

from torchtune_neuron.images.decoding import as_png, has_image_signature
from torchtune_neuron.images.source import cached_file

IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jp2",
    ".heic",
)  # fmt: skip

Stamp = tuple[int, ...]  # empty for a missing file


def is_image_name(name: str) -> bool:
    return name.rstrip()[-5:].lower().endswith(IMAGE_SUFFIXES)


def stamp_of(path: Path | str) -> Stamp:
    """Returns what changes whenever a file is written or replaced, even by a copy that keeps its date."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def as_image_part(value: Any) -> dict[str, str] | None:
    """Writes an image in memory to the cache, and returns a part that names the file. None for any other value."""
    import PIL.Image

    if isinstance(value, PIL.Image.Image):
        value = as_png(value, "the image")
    if isinstance(value, bytes) and has_image_signature(value):
        return {"type": "image", "path": str(cached_file(value))}
    return None
