"""The files in which transformers keeps a processor's settings."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json_if_present

_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"


@dataclass(frozen=True)
class Settings:
    folder: Path
    files: dict[str, dict[str, Any]]  # each file's content, by its name
    is_changed: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        files = {name: read_json_if_present(folder / name) for name in (_PROCESSOR, _IMAGE_PROCESSOR)}
        if not isinstance(files[_PROCESSOR].get("image_processor", {}), dict):
            raise UserError(f"{folder / _PROCESSOR}: image_processor must be an object.")
        return cls(folder, {name: content for name, content in files.items() if content})

    @property
    def processor(self) -> dict[str, Any]:
        """The settings for the text that stands for an image."""
        return self.files.get(_PROCESSOR, {})

    @property
    def image(self) -> dict[str, Any]:
        """The settings for sizes and pixels, without those that are null."""
        stored = self.processor.get("image_processor") or self.files.get(_IMAGE_PROCESSOR, {})
        return {key: value for key, value in stored.items() if value is not None}

    def with_image_settings(self, changes: dict[str, Any]) -> "Settings":
        """Changes both files, since older programs read only the second."""
        files = dict(self.files)
        if nested := self.processor.get("image_processor"):
            files[_PROCESSOR] = self.processor | {"image_processor": nested | changes}
        if _IMAGE_PROCESSOR in files:
            files[_IMAGE_PROCESSOR] = files[_IMAGE_PROCESSOR] | changes
        return replace(self, files=files, is_changed=True)
