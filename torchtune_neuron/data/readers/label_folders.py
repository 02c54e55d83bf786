"""Reads a folder of images that has no table. Each image's label is the name of the folder that it is in."""

import hashlib
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers.csv_header import HeaderTest
from torchtune_neuron.data.readers.folders import visible_files
from torchtune_neuron.data.readers.image_files import is_image_name
from torchtune_neuron.data.readers.rows import Row, Skip
from torchtune_neuron.data.readers.splits import TEST, TRAINING, VALIDATION, HeldOut, row_number, sliced_split
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

_SPLITS = (TRAINING, VALIDATION, TEST)


class LabelFolders:
    """Its rows have the columns `image` and `label`, in the order of their paths."""

    revision, files = None, ()

    def __init__(self, section: DatasetSection, folder: Path, held_out: HeldOut | None) -> None:
        split, *self._bounds = sliced_split(section)
        images = [file for file in visible_files(folder) if is_image_name(file.name)]
        tops = sorted({file.parts[0] for file in images})
        self._depth = 0
        # A folder named like a split is a label if nothing else shows that there are splits, as in {xray, test}.
        splits = [top for top in tops if any(top.lower() in words for words in _SPLITS)]
        if splits == tops or any(file.parts[0] in splits and len(file.parts) > 2 for file in images):
            if others := sorted(set(tops) - set(splits)):
                raise UserError(f"{folder}: {others[0]} is in none of the splits {', '.join(splits)}. Move it.")
            chosen = _chosen(folder, splits, split or (held_out.choose(folder, splits) if held_out else "train"))
            log.info(f"{folder}: using split '{chosen}'")
            images, self._depth = [file for file in images if file.parts[0] == chosen], 1
        elif split not in ("", "train"):
            raise UserError(f"{folder} has no split '{split}'. Slice it, as in train[90%:].")
        self._folder, self._images = folder, images

    def fingerprint(self) -> str:
        """Hashes the names. Whoever loads the images notes their content."""
        return hashlib.sha256(repr(sorted(map(str, self._images))).encode()).hexdigest()

    def rows(self, is_header: HeaderTest, skip: Skip) -> Iterator[tuple[int, Row]]:
        total = len(self._images)
        bounds = [row_number(bound, total) if bound else None for bound in self._bounds]
        return islice(enumerate(map(self._row, self._images)), *slice(*bounds).indices(total))

    def estimated_rows(self, is_header: HeaderTest) -> float:
        return sum(1 for _ in self.rows(is_header, lambda reason, place: None))

    def shuffle_parts(self, seed: int) -> None:
        if not any(self._bounds):
            self._images = random.Random(seed).sample(sorted(self._images), len(self._images))

    def _row(self, file: Path) -> Row:
        label = file.parent.name if len(file.parts) > self._depth + 1 else None
        return Row(str(self._folder / file), {"image": {"path": str(file)}, "label": label}, self._folder)


def _chosen(folder: Path, splits: list[str], wanted: str) -> str:
    synonyms = next((words for words in _SPLITS if wanted.lower() in words), ())
    for word in (wanted.lower(), *synonyms):
        if found := [split for split in splits if split.lower() == word]:
            return found[0]
    raise UserError(f"{folder} has no split '{wanted}', only {', '.join(splits)}. Set dataset.split to one of them.")
