"""Finds the columns that hold a row's images."""

import re
from collections.abc import Callable, Collection
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from torchtune_neuron.data.readers.image_files import is_image_name, stamp_of
from torchtune_neuron.data.readers.rows import require_value
from torchtune_neuron.data.shapes.cells import as_number, as_structure, is_blank
from torchtune_neuron.data.shapes.column_names import ignore_override, overrides, plain_name
from torchtune_neuron.data.shapes.image_loader import path_in
from torchtune_neuron.data.shapes.marks import Refused
from torchtune_neuron.images.web import is_web_address

IMAGE_ROLES = ("images", "image")  # the keys of `dataset.columns` that name the column

_IMAGES = re.compile(r"(?:image|img)s?(?:_?(\d+))?")
# These count only if there is no column of the first kind, beside which they say where its image came from.
_LINKS = re.compile(r"(?:image|img)s?_?(bytes|base64|data|path|file|file_?name|name|url)s?")
_LINK_ORDER = ("bytes", "base64", "data", "path", "file", "filename", "name", "url")
# These count only for a model that takes images.
_PICTURES = ("photo", "picture", "pic", "scan", "screenshot")
_LIKELY = re.compile(rf"(({'|'.join(_PICTURES)})s?_?)?(file_?name|file_?path|file|path|url)?s?(_?\d+)?")
_SEPARATOR = re.compile(r"\s*[\n;|,]\s*")
_WORDS_IN_A_NAME = 6  # as in "WhatsApp Image 2026-01-31 at 9.05.00 AM.jpeg". Longer text is taken for prose


class _Names(NamedTuple):
    """A row's columns that may hold images, judged by their names."""

    certain: list[str]
    links: list[str]
    likely: list[str]


class Found(NamedTuple):
    columns: list[str]  # those whose images are used
    others: list[str]  # those that only describe these images, or are empty
    is_certain: bool  # whether the columns can mean nothing else


class ImageColumns:
    def __init__(self, columns: dict[str, str], key: str, *, takes_images: bool) -> None:
        """`columns` is the user's `dataset.columns`, and `key` is the dataset's key in the config."""
        self._key, self._takes_images = key, takes_images
        self.mapped = next((columns[role] for role in IMAGE_ROLES if columns.get(role)), None)
        self._spoken_for = {plain_name(name or role) for role, name in columns.items()}
        self._names_of = lru_cache(maxsize=256)(self._names)

    def find(self, values: dict[str, Any]) -> Found | None:
        if not any(names := self._names_of(tuple(values))):
            return None
        certain, links, likely = ([name for name in group if not _is_empty(values[name])] for group in names)
        likely = [name for name in likely if _is_meant_as_images(name, values[name])]
        columns = certain or links[:1] or likely
        unnumbered = [name for name in columns if not name.rstrip()[-1].isdigit()]
        if len(unnumbered) > 1 and len({repr(self.images_in(values, [name])) for name in unnumbered}) > 1:
            raise Refused(
                f"both '{unnumbered[0]}' and '{unnumbered[1]}' have images. List them in one column, or choose one "
                f"with {overrides(f'{self._key}.columns', images=unnumbered[0])}."
            )
        columns = [name for name in columns if name not in unnumbered[1:]]
        others = [name for name in (*names.certain, *names.links, *likely) if name not in columns]
        return Found(columns, others, is_certain=bool(certain))

    def images_in(self, values: dict[str, Any], columns: list[str]) -> list[Any]:
        return [image for name in columns for image in _entries(require_value(name, values[name]), name)]

    def refuse_unread(self, unread: dict[str, Any], folder: Path | None) -> None:
        """Refuses a row without images, if a column that is not read has one or names one."""
        for name, value in unread.items():
            if not _looks_like_images(value) or plain_name(name) in self._spoken_for:
                continue
            if not (self._takes_images or _LIKELY.fullmatch(plain_name(name))):
                continue
            first = _entries(value, name)[0]
            if isinstance(first, str) and is_image_name(first) and not self._names_a_file(first, folder):
                continue
            use = f"set {overrides(f'{self._key}.columns', images=name)}"
            raise Refused(
                f"'{name}' has an image, which the model would not see. To train on it, "
                f"{use if self._takes_images else 'use a model that takes images'}. To ignore the column on purpose, "
                f"set {ignore_override(self._key, name)}."
            )

    def refuse_further(
        self, values: dict[str, Any], unread: Collection[str], is_further: Callable[[Any], bool]
    ) -> None:
        """Refuses a row with images, if a column that is not read has one more."""
        found = self.find(values)
        pictures = [name for name in (found.others if found else ()) if plain_name(name).startswith(_PICTURES)]
        for name in (*unread, *pictures):
            if not _looks_like_images(value := values.get(name)) or plain_name(name) in self._spoken_for:
                continue
            if any(map(is_further, _entries(value, name))):
                raise Refused(
                    f"'{name}' has a further image, which the model would not see. To train on it too, list the "
                    "row's images in one column, or name their columns image_1, image_2 and so on. To ignore the "
                    f"column on purpose, set {ignore_override(self._key, name)}."
                )

    def _names_a_file(self, text: str, folder: Path | None) -> bool:
        """A missing file counts for a model that takes images, since the images may be in another folder."""
        if self._takes_images and not is_web_address(text) and len(text.split()) <= _WORDS_IN_A_NAME:
            return True
        return bool(folder and stamp_of(path_in(folder, text)))

    def _names(self, names: tuple[str, ...]) -> _Names:
        plain = {name: plain_name(name) for name in names}
        free = {name: own for name, own in plain.items() if own and own not in self._spoken_for}
        numbers = {name: int(found[1] or 0) for name, own in free.items() if (found := _IMAGES.fullmatch(own))}
        kinds = {name: found[1].replace("_", "") for name, own in free.items() if (found := _LINKS.fullmatch(own))}
        links = sorted(kinds, key=lambda name: _LINK_ORDER.index(kinds[name]))
        if self.mapped and (chosen := [name for name, own in plain.items() if own == plain_name(self.mapped)]):
            return _Names(chosen, [*links, *numbers], [])
        likely = [name for name, own in free.items() if self._takes_images and _LIKELY.fullmatch(own)]
        return _Names(sorted(numbers, key=numbers.__getitem__), links, likely)


def _is_empty(value: Any) -> bool:
    """A count of 0, or false, says that the row has no image."""
    return is_blank(value) or (isinstance(value, str | int | float) and as_number(value) == 0)


def _entries(value: Any, column: str) -> list[Any]:
    """Returns the images that a cell lists. A spreadsheet's cell may have several names, or a list as text."""
    if isinstance(value, str):
        if re.match(r"""\s*(\[\s*\{?|\{)\s*["']""", value):
            value = as_structure(value, column)
        elif len(value) < 10_000 and all(map(is_image_name, names := _SEPARATOR.split(value.strip("\n;|, ")))):
            value = names
    return list(value) if isinstance(value, list) else [value]


def _is_meant_as_images(name: str, value: Any) -> bool:
    """In a column of pictures any cell counts, so that a PDF or a mistyped name is reported, and not left out."""
    return plain_name(name).startswith(_PICTURES) or _looks_like_images(value)


def _looks_like_images(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _looks_like_images(value[0])
    if isinstance(value, dict):  # a cell of `datasets`, or an image that a Python program passed in
        is_cell = value.keys() <= {"type", "bytes", "path"} and ("bytes" in value or value.get("type") == "image")
        return is_cell or (value.keys() == {"path"} and _looks_like_images(value["path"]))
    if not isinstance(value, str):
        return False
    return value.startswith("data:image/") or (len(value) < 10_000 and is_image_name(value.rstrip("\"'] ")))
