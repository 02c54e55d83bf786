"""Cuts tiles into patches, and lays the patches of all tiles end to end."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from torchtune_neuron.modules.vision_specs import TowerSpec


class Span(NamedTuple):
    """Consecutive groups of patches, all of one size. A patch sees the patches of its own group."""

    groups: int
    size: int


class Grid(NamedTuple):
    """The patches of one tile."""

    rows: int
    columns: int
    places: Tensor  # [patches, 2] each patch's row and column


class Patches(NamedTuple):
    """A cell's patches are neighbours, so joining them copies nothing. So are a window's, and a tile's."""

    pixels: Tensor  # [patches, inputs]
    grids: list[Grid]
    tiles: list[Span]
    windows: list[Span]
    reading_order: Tensor | None  # the indices of the cells in reading order, if windows have moved them


def cut_into_patches(tiles: Sequence[Tensor], spec: TowerSpec) -> Patches:
    """`tiles` are each [3, height, width], on the host. Pixels past the last whole cell are left out."""
    merge, pixels, grids, orders, windows = spec.merge, [], [], [], []
    for tile in tiles:
        rows, columns = (side // (spec.patch * merge) for side in tile.shape[1:])
        indices = torch.arange(rows * merge, device="cpu"), torch.arange(columns * merge, device="cpu")
        places = torch.cartesian_prod(*indices).view(rows, merge, columns, merge, 2).transpose(1, 2)
        cells, places = _cells_of(tile, rows, columns, spec), places.reshape(rows * columns, -1, 2)
        if spec.window:
            order, sizes = _by_window(rows, columns, spec.window)
            cells, places = cells[order], places[order]
            orders.append(order)
            windows += [size * merge**2 for size in sizes]
        pixels.append(cells.flatten(0, 1))
        grids.append(Grid(rows * merge, columns * merge, places.flatten(0, 1)))
    starts = accumulate(map(len, orders), initial=0)
    inverses = [order.argsort() + start for order, start in zip(orders, starts, strict=False)]
    spans = _spans([len(grid.places) for grid in grids]), _spans(windows)
    return Patches(joined(pixels), grids, *spans, joined(inverses) if inverses else None)


def joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenates tensors, without copying a single one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _cells_of(tile: Tensor, rows: int, columns: int, spec: TowerSpec) -> Tensor:
    """Returns [cells, patches in a cell, inputs], with both the cells and their patches in reading order."""
    merge, patch = spec.merge, spec.patch
    tile = tile[:, : rows * merge * patch, : columns * merge * patch]
    cut = tile.reshape(3, 1, rows, merge, patch, columns, merge, patch).expand(-1, spec.frames, *[-1] * 6)
    within_patch = (1, 4, 7, 0) if spec.channels_last else (0, 1, 4, 7)
    cells = cut.permute(2, 5, 3, 6, *within_patch).reshape(rows * columns, merge**2, -1)
    return 2 * cells - 1 if spec.centres_pixels else cells


def _by_window(rows: int, columns: int, side: int) -> tuple[Tensor, list[int]]:
    """Returns the cells' indices window by window, and the windows' sizes.

    Windows at the edges are smaller. Those of one size are put together, so that attention takes them in one call.
    """
    cells = torch.arange(rows * columns, device="cpu").view(rows, columns)
    windows = [window.flatten() for band in cells.split(side) for window in band.split(side, 1)]
    windows.sort(key=len)
    return torch.cat(windows), [len(window) for window in windows]


def _spans(sizes: Sequence[int]) -> list[Span]:
    return [Span(len(list(same)), size) for size, same in groupby(sizes)]
