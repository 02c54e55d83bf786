"""Reads stored tensors by their canonical names, one region at a time."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.quantized import dequantized
from torchtune_neuron.checkpoint.tensor_files import Region, TensorFiles
from torchtune_neuron.models.families import quantization_of
from torchtune_neuron.models.heads import HEADS
from torchtune_neuron.models.names import HEAD, PEFT_PREFIX, TEXT_MODEL, canonical_place, vision_name
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json_if_present
from torchtune_neuron.utils.hub import WEIGHT_FILES, shard_names

Read = Callable[[str, Region], Tensor]  # by canonical name

_CONVERT = "Use the model's Hugging Face format: config.json with model.safetensors or pytorch_model.bin."


class StoredTensors:
    """The tensors in a set of files. A layer's experts are read as one tall matrix, whether stored stacked or not."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.folder, self._files = files[0].parent, TensorFiles(files)
        quantization = quantization_of(read_json_if_present(self.folder / "config.json"))
        self.entries = dequantized(self._files.entries, quantization, self.folder)  # by their names in the files
        self._files.release()
        self.left_out: list[str] = []  # tensors outside the text model, such as a vision tower's
        is_wrapped = any(map(TEXT_MODEL.search, self.entries))
        by_position: dict[str, dict[tuple[int, ...], str]] = defaultdict(dict)
        for stored in self.entries:
            _refuse_other_formats(stored, self.folder)
            is_outside = is_wrapped and not TEXT_MODEL.search(stored) and not _belongs_to_head(stored)
            if not is_outside and (place := canonical_place(stored)):
                by_position[place[0]][place[1]] = stored
            else:
                self.left_out.append(stored)
        # For each canonical name, the stored tensors whose rows it concatenates.
        self.sources = {name: [found[position] for position in sorted(found)] for name, found in by_position.items()}
        self.shapes = {name: self._shape(name) for name in self.sources}
        self.dtypes = {name: self.entries[sources[0]].dtype for name, sources in self.sources.items()}

    @classmethod
    def find(cls, folder: Path, names: Sequence[str] = WEIGHT_FILES) -> "StoredTensors":
        """Opens the first of `names` that exists in `folder`, as one file or as shards with an index."""
        for name in names:
            if (folder / name).is_file():
                return cls([folder / name])
            if (index := folder / f"{name}.index.json").is_file():
                return cls([folder / shard for shard in shard_names(index)])
        refuse_other_folders(folder)
        raise UserError(f"{folder} contains no {' or '.join(names)}, either as one file or in shards.")

    @classmethod
    def of_model(cls, folder: Path, listed: Sequence[str] | None) -> "StoredTensors":
        return cls([folder / name for name in listed]) if listed else cls.find(folder)

    def with_vision(self) -> "StoredTensors":
        """Returns these files with the tensors of a vision tower and a projector too.

        Each is read as a vector or a matrix: a convolution's kernels are flattened, and a stack of tables is one table.
        """
        found = {name: stored for stored in self.left_out if (name := vision_name(stored))}
        both = copy.copy(self)
        both.left_out = [stored for stored in self.left_out if not vision_name(stored)]
        both.sources = self.sources | {name: [stored] for name, stored in found.items()}
        both.shapes = self.shapes | {name: _flat_shape(self.entries[stored].shape) for name, stored in found.items()}
        both.dtypes = self.dtypes | {name: self.entries[stored].dtype for name, stored in found.items()}
        return both

    def read(self, name: str, region: Region = ()) -> Tensor:
        if not self.shapes[name]:
            return self.read_stored(self.sources[name][0])
        start, stop, _ = (region[0] if region else slice(None)).indices(self.shapes[name][0])
        parts = [self._rows(name, stored, rows) for stored, rows in self.spans(name, start, stop)]
        self._files.release()
        if not parts:
            parts = [torch.empty(0, *self.shapes[name][1:], dtype=self.dtypes[name])]
        return (torch.cat(parts) if len(parts) > 1 else parts[0])[(slice(None), *region[1:])]

    def read_stored(self, stored: str) -> Tensor:
        """Reads a whole tensor by its name in the files."""
        tensor = self.entries[stored].read(())
        self._files.release()
        return tensor

    def spans(self, name: str, start: int, stop: int) -> Iterator[tuple[str, slice]]:
        """Yields each stored tensor that overlaps these rows of a canonical tensor, with its own overlapping rows."""
        if start >= stop:
            return
        sources = self.sources[name]
        height = self.shapes[name][0] // len(sources) or 1
        for index in range(start // height, -(-stop // height)):
            yield sources[index], slice(max(0, start - index * height), min(height, stop - index * height))

    def require(self, shapes: dict[str, tuple[int, ...]], remedy: str, *, spare: Collection[str] = ()) -> None:
        """Refuses the files unless they contain exactly these tensors. Those in `spare` may be present too."""
        for name, shape in shapes.items():
            if name not in self.shapes:
                raise UserError(f"{self.folder} lacks the tensor {name}. {remedy}")
            if self.shapes[name] != shape:
                raise UserError(f"{self.folder}: {name} is {list(self.shapes[name])}, not {list(shape)}. {remedy}")
        if unused := [name for name in self.shapes if name not in shapes and name not in spare]:
            raise UserError(f"{self.folder} contains the tensor {unused[0]}, which this model does not have. {remedy}")

    def _shape(self, name: str) -> tuple[int, ...]:
        shape, *others = (self.entries[stored].shape for stored in self.sources[name])
        if any(other != shape for other in others):
            raise UserError(f"{self.folder}: the experts in {name} differ in shape.")
        if ".experts." in name and (others or len(shape) == 3):
            return (len(self.sources[name]) * math.prod(shape[:-1]), shape[-1])
        return shape

    def _rows(self, name: str, stored: str, rows: slice) -> Tensor:
        entry = self.entries[stored]
        if len(entry.shape) == len(self.shapes[name]):
            return entry.read((rows,))
        if len(entry.shape) != 3:
            return entry.read(()).reshape(self.shapes[name])[rows]
        first, height = rows.start // entry.shape[1], entry.shape[1]
        experts = entry.read((slice(first, -(-rows.stop // height)),))
        return experts.flatten(0, 1)[rows.start - first * height : rows.stop - first * height]


def _flat_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) <= 2:
        return shape or (1,)
    return (shape[0] * shape[1], shape[2]) if len(shape) == 3 else (shape[0], math.prod(shape[1:]))


def listed_files(files: Any) -> list[str] | None:
    """Expands torchtune's `checkpoint_files`, which is a list, or a map of `filename_format` and `max_filename`."""
    if not isinstance(files, Mapping):
        return [str(file) for file in files] if files else None
    last = str(files["max_filename"]).zfill(5)
    return [files["filename_format"].format(str(number).zfill(len(last)), last) for number in range(1, int(last) + 1)]


def refuse_other_folders(folder: Path) -> None:
    if any(folder.glob("consolidated*")) or (folder / "params.json").is_file():
        raise UserError(f"{folder} is in Meta's format, whose weights are permuted. {_CONVERT}")
    if any(folder.glob("torchtune_model*.pt")):
        raise UserError(f"{folder} is in torchtune's format, whose weights are permuted. {_CONVERT}")


def _refuse_other_formats(name: str, file: Path) -> None:
    if ".attention.wq." in name:
        raise UserError(f"{file} is in Meta's format, whose weights are permuted. {_CONVERT}")
    if ".sa_norm." in name or ".attn.output_proj." in name:
        raise UserError(f"{file} is in torchtune's format, whose weights are permuted. {_CONVERT}")


def _belongs_to_head(stored: str) -> bool:
    layers = (f"{kind.layer}." for kind in HEADS.values() if kind.layer)
    return stored.removeprefix(PEFT_PREFIX).startswith((HEAD.removesuffix("weight"), *layers))
