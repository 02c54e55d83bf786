"""The interface that each family's image processor implements, and the image that it prepares."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from torchtune_neuron.images.decoding import BadImage
from torchtune_neuron.images.image import Image, Layout, Size
from torchtune_neuron.images.settings import Settings
from torchtune_neuron.images.source import ImageSource
from torchtune_neuron.utils.errors import UserError

if TYPE_CHECKING:
    import PIL.Image

# Pillow's filters, as a processor's config numbers them. Pillow is imported only where it is used, so that training on
# text also works on a GPU machine that lacks it.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3

CLIP_COLOURS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_LONGEST_SIDE = 1 << 16  # far above any model's, so that damaged settings cannot fill the memory


class ImageProcessor(ABC):
    """Gives the same sizes, pixels and text as the family's processor in transformers, with its Pillow backend."""

    defaults: ClassVar[dict[str, Any]]  # for the settings that a model's files leave out
    placeholder: str  # what the chat template writes for an image
    feature_token: str  # the token whose embedding a feature replaces

    def __init__(self, settings: Settings, named_tokens: Mapping[str, str], max_tokens: int | None = None) -> None:
        import PIL.Image

        self.settings, self._named_tokens, self._max_tokens = settings, named_tokens, max_tokens
        self._values: dict[str, Any] = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
        self._values |= self.defaults | settings.image
        try:
            for key, supported in {"do_resize": True, "do_center_crop": False, "do_pan_and_scan": False}.items():
                if bool(self._values.get(key, supported)) != supported:
                    raise ValueError(f"{key} must be {str(supported).lower()}")
            self._resample = PIL.Image.Resampling(self._values["resample"])
            self._levels = self._normalised_levels()
            self._configure(self._values)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UserError(f"Cannot use the image processor's settings in {settings.folder}: {problem}.") from None

    @abstractmethod
    def _configure(self, values: dict[str, Any]) -> None:
        """Reads the family's own settings."""

    @abstractmethod
    def layout(self, height: int, width: int) -> Layout: ...

    @abstractmethod
    def expansion(self, layout: Layout) -> str: ...

    @abstractmethod
    def _capped(self, max_tokens: int) -> dict[str, Any]:
        """Returns the settings to change, so that an image takes at most `max_tokens`."""

    @property
    @abstractmethod
    def fewest_tokens(self) -> int:
        """The lowest cap that the family's settings can express."""

    @property
    def marked_placeholder(self) -> str:
        """The text for an image where the chat template does not know images."""
        return self.placeholder

    @property
    def mean_and_std(self) -> tuple[list[float], list[float]]:
        """For each channel, what turns a level from 0 to 1 into the value that the tower takes."""
        std = 1 / (self._levels[:, -1] - self._levels[:, 0])
        return (-self._levels[:, 0] * std).tolist(), std.tolist()

    @property
    def token_range(self) -> tuple[int, int]:
        """The areas, in tokens, to which small images are enlarged and large ones are shrunk."""
        largest = self.layout(_LONGEST_SIDE, _LONGEST_SIDE)
        return 1, len(largest.tile_sizes) * largest.grid[0] * largest.grid[1]

    @cached_property
    def fingerprint(self) -> str:
        """Hashes everything that affects an image's layout, pixels and text."""
        settings = (type(self).__name__, sorted(self._values.items()), self.settings.processor, self._max_tokens)
        return hashlib.sha256(repr(settings).encode()).hexdigest()

    def with_max_tokens(self, max_tokens: int | None) -> Self:
        """Returns a processor whose own settings keep an image within `max_tokens`. It never enlarges an image."""
        if max_tokens is None:
            return self
        if max_tokens < self.fewest_tokens:
            raise UserError(f"vision.max_tokens is {max_tokens}, but this model needs at least {self.fewest_tokens}.")
        changes = {key: value for key, value in self._capped(max_tokens).items() if value != self._values.get(key)}
        settings = self.settings.with_image_settings(changes) if changes else self.settings
        return type(self)(settings, self._named_tokens, max_tokens)

    def prepare(self, source: ImageSource) -> Image:
        """Works out the image's tiles and tokens from its size, without decoding it."""
        try:
            layout = self.layout(source.height, source.width)
        except BadImage as problem:
            raise BadImage(f"{source.name} is {source.width} x {source.height}: {problem}") from None
        key = hashlib.sha256(repr((source.digest, layout, self._resample.value)).encode() + self._levels.tobytes())
        image = Image(key.hexdigest()[:32], source, layout, self)
        if self._max_tokens and image.tokens > self._max_tokens:
            raise BadImage(
                f"{source.name} is {source.width} x {source.height}, and so narrow that it needs {image.tokens} "
                f"tokens. Pad or crop it, or raise vision.max_tokens from {self._max_tokens}."
            )
        return image

    def pixels(self, image: PIL.Image.Image, layout: Layout) -> list[np.ndarray]:
        for size in layout.resizes:
            image = self._resized(image, size)
        return [
            np.stack([levels.take(np.asarray(band)) for levels, band in zip(self._levels, tile.split(), strict=True)])
            for tile in self._tiles(image, layout)
        ]

    def _tiles(self, image: PIL.Image.Image, layout: Layout) -> list[PIL.Image.Image]:
        return [image]

    def _resized(self, image: PIL.Image.Image, size: Size) -> PIL.Image.Image:
        return image.resize((size.width, size.height), self._resample)

    def _normalised_levels(self) -> np.ndarray:
        """Returns [3, 256]: the value that the tower takes for each level of each channel."""
        values = self._values
        scale = float(values["rescale_factor"]) if values["do_rescale"] else 1.0
        levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
        if not values["do_normalize"]:
            return levels
        mean, std = (np.array(values[key], np.float32).reshape(-1, 1) for key in ("image_mean", "image_std"))
        if not (std > 0).all():
            raise ValueError("image_std must be positive")
        return (levels - mean) / std


def whole_number(values: Mapping[str, Any], key: str, largest: int = _LONGEST_SIDE) -> int:
    if type(value := values[key]) is not int or not 0 < value <= largest:
        raise ValueError(f"{key} must be a whole number from 1 to {largest:,}, not {repr(value)[:40]}")
    return value


def one_tile(size: Size, cell: int) -> Layout:
    """Returns the layout of an image that is resized once, and has a feature for each square of `cell` pixels."""
    return Layout((size,), (size,), (size.height // cell, size.width // cell))


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
