"""The files in which transformers keeps a processor's settings."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import own_files, read_json, read_json_if_present, write_json

_PROCESSOR, _IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"


@dataclass(frozen=True)
class Settings:
    folder: Path
    files: dict[str, dict[str, Any]]  # each file's content, by its name

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        found = (file for name in (_PROCESSOR, _IMAGE_PROCESSOR) for file in own_files(folder, name, namesakes=True))
        files = {file.name: read_json(file) for file in found}
        if not isinstance(files.get(_PROCESSOR, {}).get("image_processor", {}), dict):
            raise UserError(f"{folder / _PROCESSOR}: image_processor must be an object.")
        return cls(folder, files)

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
        return replace(self, files=files)

    def write(self, folder: Path) -> None:
        """Writes the files. One that is unchanged is copied byte for byte."""
        for name, content in self.files.items():
            if content == read_json_if_present(self.folder / name):
                shutil.copyfile(self.folder / name, folder / name)
            else:
                write_json(folder / name, content)
