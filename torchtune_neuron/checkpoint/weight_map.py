"""Applies a model's weight specs, to load shards in memory from tensors on disk and to save them back."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.reading import Read, Region
from torchtune_neuron.checkpoint.rounding import for_dtype
from torchtune_neuron.checkpoint.writing import Header, Part, only_finite, write_tensors
from torchtune_neuron.models.names import hf_name
from torchtune_neuron.modules import Piece, Renamed, TransformerDecoder
from torchtune_neuron.utils.errors import UserError


class Shard(NamedTuple):
    """This process's shard of a parameter, or of optimizer state with the same shape."""

    values: Tensor
    region: Region  # every slice has an explicit start and stop
    is_primary: bool = True  # of the processes that have the same region, only the primary one saves and counts it
    to_host: Callable[[Tensor], Tensor] = Tensor.cpu
    master_dtype: torch.dtype | None = None  # set if these values are a plain cast of master weights in this dtype

    @classmethod
    def whole(cls, tensor: Tensor, is_primary: bool = True) -> "Shard":
        return cls(tensor.detach(), tuple(slice(0, size) for size in tensor.shape), is_primary)


class WeightMap:
    """Maps a model's parameters to its stored tensors. It reads no weights, and refuses specs that have no inverse."""

    def __init__(self, model: TransformerDecoder) -> None:
        self.pieces: dict[str, list[Piece]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        if buffers := [name for name, _ in model.named_buffers()]:
            raise UserError(f"The model has a buffer, {buffers[0]}, that nothing would load. Make it a parameter.")
        for prefix, module in model.named_modules():
            specs = module.weight_specs() if hasattr(module, "weight_specs") else {}
            whole_shapes = getattr(module, "whole_shapes", {})  # of the parameters that have been sharded
            for name, parameter in module.named_parameters(recurse=False):
                if not (shape := whole_shapes.get(name, parameter.shape)):
                    raise UserError(
                        f"The parameter {prefix}.{name} is a scalar, and cannot be saved. Give it the shape (1,)."
                    )
                pieces = specs.get(name, Renamed(f".{name}")).pieces(shape[0])
                self._add(f"{prefix}.{name}".lstrip("."), shape, [_absolute(piece, prefix, model) for piece in pieces])
        self._require_inverse()

    def load(self, name: str, shard: Shard, read: Read) -> None:
        overlaps, read = list(self._overlaps(name, shard)), for_dtype(read, shard.master_dtype or shard.values.dtype)
        if len(overlaps) == 1 and overlaps[0][2] == slice(0, len(shard.values)):
            values = read(*overlaps[0][:2])
        else:  # assemble on the CPU, since a device may compile a program for each slice
            values = torch.zeros(shard.values.shape, dtype=shard.values.dtype, device="cpu")
            for stored, region, rows in overlaps:
                values[rows] = read(stored, region)
        with torch.no_grad():
            shard.values.copy_(values if shard.values.is_cpu else values.to(shard.values.dtype))

    def save(
        self,
        path: Path,
        shards: dict[str, Shard],
        dtype: torch.dtype | None,
        *,
        is_main: bool,
        rename: Callable[[str], str] = str,
        must_be_finite: bool = False,
    ) -> None:
        """Writes shards under their stored names. Every process calls this. Without `dtype`, tensors keep their own."""
        headers = {
            rename(piece.name): Header(self.shapes[piece.name], dtype or shard.values.dtype)
            for name, shard in shards.items()
            for piece in self.pieces[name]
        }
        parts = ((rename(name), region, values) for name, region, values in self.parts(shards))
        write_tensors(path, headers, only_finite(parts, headers) if must_be_finite else parts, is_main=is_main)

    def shapes_of(self, names: list[str]) -> dict[str, tuple[int, ...]]:
        return {piece.name: self.shapes[piece.name] for name in names for piece in self.pieces[name]}

    def parts(self, shards: dict[str, Shard]) -> Iterator[Part]:
        """Yields the regions of stored tensors that this process writes."""
        for name, shard in shards.items():
            if shard.is_primary:
                values = shard.to_host(shard.values)
                yield from ((stored, region, values[rows]) for stored, region, rows in self._overlaps(name, shard))

    def _overlaps(self, name: str, shard: Shard) -> Iterator[tuple[str, Region, slice]]:
        """Yields each stored tensor that a shard overlaps, with the region in it and the matching rows of the shard."""
        held, *columns = shard.region
        for stored, row, stored_row, count in self.pieces[name]:
            start, stop = max(row, held.start), min(row + count, held.stop)
            if start < stop:
                there = slice(start - row + stored_row, stop - row + stored_row)
                yield stored, (there, *columns), slice(start - held.start, stop - held.start)

    def _add(self, name: str, shape: tuple[int, ...], pieces: list[Piece]) -> None:
        self.pieces[name], end = pieces, 0
        for piece in sorted(pieces, key=lambda piece: piece.row):
            if piece.row < end or piece.row + piece.rows > shape[0]:
                raise UserError(f"The weight spec of {name} has pieces that overlap, or lie past its {shape[0]} rows.")
            end = piece.row + piece.rows
            rows = max(self.shapes.get(piece.name, (0,))[0], piece.stored_row + piece.rows)
            self.shapes[piece.name] = (rows, *shape[1:])

    def _require_inverse(self) -> None:
        spans = defaultdict(list)
        for piece in (piece for pieces in self.pieces.values() for piece in pieces):
            spans[piece.name].append((piece.stored_row, piece.stored_row + piece.rows))
        for stored, found in spans.items():
            starts, stops = zip(*sorted(found), strict=True)
            if starts != (0, *stops[:-1]):
                raise UserError(f"The weight specs do not cover each row of {stored} once, so it could not be saved.")


def _absolute(piece: Piece, module: str, model: TransformerDecoder) -> Piece:
    name = module + piece.name if piece.name.startswith(".") else f"{module.rpartition('.')[0]}.{piece.name}"
    architecture = model.architecture
    return piece._replace(name=hf_name(name.lstrip("."), architecture.output_norms, architecture.renames))
