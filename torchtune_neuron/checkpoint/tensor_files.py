"""Opens safetensors and `.bin` files, and lists their tensors under the names that they are stored with."""

import pickle
import zipfile
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchtune_neuron.utils.errors import DamagedFileError, UserError

Region = tuple[slice, ...]  # rows, then columns; () is everything

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Region], Tensor]  # reads the whole tensor, or a slice of its first dimension


class TensorFiles:
    """Files stay memory-mapped only until `release`, so that a process keeps in memory only what it has copied."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._unpickled = lru_cache(maxsize=1)(_unpickle)
        self._opened = lru_cache(maxsize=2)(partial(safe_open, framework="pt"))
        self.entries: dict[str, Entry] = {}
        for file in files:
            if not file.is_file():
                raise DamagedFileError(f"{file} is missing.", "Download or copy the model again.")
            for name, shape, dtype in self._listing(file):
                self.entries[name] = Entry(shape, dtype, partial(self._read, file, name))

    def release(self) -> None:
        self._opened.cache_clear()

    def _read(self, file: Path, name: str, region: Region) -> Tensor:
        is_safe = file.suffix == ".safetensors"
        return (self._opened(file).get_tensor(name) if is_safe else self._unpickled(file)[name])[region]

    def _listing(self, file: Path) -> list[tuple[str, tuple[int, ...], torch.dtype]]:
        if file.suffix != ".safetensors":
            return [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in self._unpickled(file).items()]
        try:
            with safe_open(file, "pt") as opened:
                views = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
                return [(name, tuple(view.get_shape()), DTYPES[view.get_dtype()]) for name, view in views.items()]
        except KeyError as error:
            raise UserError(f"{file} contains a tensor of the dtype {error}, which is not supported.") from None
        except (SafetensorError, OSError) as error:
            raise DamagedFileError(
                f"{file} is not a complete safetensors file ({error}).", "Download it again."
            ) from None


def _unpickle(file: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError):
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UserError(f"{file} is damaged, or contains more than tensors and could run code. It was not loaded.")
    return tensors
