"""Writes safetensors files from many processes at once. Each process writes the regions of its own shards."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.tensor_files import DTYPES, Region
from torchtune_neuron.utils.errors import TuneError
from torchtune_neuron.utils.files import write_json

MAX_FILE_BYTES = 5 * 10**9
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    listed_shape: tuple[int, ...] | None = None  # the shape to put in the file, if it has more dimensions

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Part = tuple[str, Region, Tensor]


def write_tensors(
    path: Path, headers: dict[str, Header], parts: Iterable[Part], *, is_main: bool, limit: int = MAX_FILE_BYTES
) -> None:
    """Writes this process's parts of a safetensors file.

    Every process must pass the same `headers`. Above `limit` bytes, `path` becomes numbered files with an index.
    """
    files = group_into_files(path, headers, limit, write_index=is_main)
    places: dict[str, tuple[int, int]] = {}  # name -> file descriptor, offset
    with ExitStack() as stack:
        for file, names in files.items():
            descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            preamble, offsets = _preamble({name: headers[name] for name in names})
            places |= {name: (descriptor, len(preamble) + offset) for name, offset in offsets.items()}
            if is_main:
                _write_at(descriptor, memoryview(preamble), 0)
        for name, region, tensor in parts:
            _write_region(*places[name], headers[name], region, tensor)
        for descriptor in {descriptor for descriptor, _ in places.values()}:
            os.fsync(descriptor)


def only_finite(parts: Iterable[Part], headers: dict[str, Header]) -> Iterator[Part]:
    """Passes `parts` through, and raises at the first tensor that would not be finite in its stored dtype."""
    for name, region, tensor in parts:
        if tensor.numel() and not torch.stack(tensor.aminmax()).to(headers[name].dtype).isfinite().all():
            raise TuneError(
                f"{name} is not finite in {headers[name].dtype}, so the model is not saved. "
                "Try a lower optimizer.lr, or dtype=mixed."
            )
        yield name, region, tensor


def group_into_files(path: Path, headers: dict[str, Header], limit: int, *, write_index: bool) -> dict[Path, list[str]]:
    groups: list[list[str]] = [[]]
    size = 0
    for name, header in headers.items():
        if groups[-1] and size + header.bytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += header.bytes
    if len(groups) == 1:
        return {path: groups[0]}
    files = {path.with_stem(f"{path.stem}-{n:05}-of-{len(groups):05}"): names for n, names in enumerate(groups, 1)}
    if write_index:
        weight_map = {name: file.name for file, names in files.items() for name in names}
        metadata = {"total_size": sum(header.bytes for header in headers.values())}
        write_json(path.with_name(f"{path.name}.index.json"), {"metadata": metadata, "weight_map": weight_map})
    return files


def _preamble(headers: dict[str, Header]) -> tuple[bytes, dict[str, int]]:
    """Returns a safetensors file's header bytes, and each tensor's offset from the end of the header."""
    listing: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for name, header in sorted(headers.items(), key=lambda item: -item[1].dtype.itemsize):  # keeps tensors aligned
        offsets[name], end = end, end + header.bytes
        listing[name] = {
            "dtype": _CODES[header.dtype],
            "shape": header.listed_shape or header.shape,
            "data_offsets": [offsets[name], end],
        }
    text = json.dumps(listing).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets


def _write_region(descriptor: int, offset: int, header: Header, region: Region, tensor: Tensor) -> None:
    if not tensor.numel():
        return
    content = tensor.detach().cpu().to(header.dtype).contiguous().view(-1).view(torch.uint8).numpy().data
    strides = [math.prod(header.shape[dim + 1 :]) * header.dtype.itemsize for dim in range(len(header.shape))]
    offset += sum((span.start or 0) * stride for span, stride in zip(region, strides, strict=False))
    if tensor.shape[1:] == header.shape[1:]:
        _write_at(descriptor, content, offset)
        return
    width = len(content) // len(tensor)
    for row in range(len(tensor)):
        _write_at(descriptor, content[row * width : (row + 1) * width], offset + row * strides[0])


def _write_at(descriptor: int, content: memoryview, offset: int) -> None:
    while content:
        written = os.pwrite(descriptor, content[: 1 << 30], offset)
        content, offset = content[written:], offset + written
