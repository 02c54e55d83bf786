"""A grouped matmul in Triton, which reads the groups' ends on the GPU, so that the host never waits for them.

The number of rows decides only how many programs are launched. So a layer runs the same compiled kernel in the check
before the first step, in training and in decoding, and a CUDA graph can replay it.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtune_neuron.utils import transfers

# A tile of 64 rows pads a small group little, and with a single row in it, it is still limited by reading the weights.
_TILE_ROWS, _TILE_COLUMNS, _TILE_DEPTH_BYTES = 64, 128, 128
_TILE_CODED_COLUMNS = 64  # decoding takes registers too
_SMALLEST_TILE = 16  # that `tl.dot` takes
_LAUNCH = {"num_warps": 4, "num_stages": 3}  # these fit the 99 KiB of shared memory that the smaller GPUs have


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Computes `torch._grouped_mm(a, b, ends)` for a 2-D `a`, with any widths. It sums in fp32, in a fixed order."""
    return _by_depth(a, b, ends) if b.dim() == 2 else _by_rows(a, b, ends)


def grouped_mm_of_codes(
    a: Tensor, codes: Tensor, scales: Tensor, levels: tuple[float, ...], ends: Tensor, is_transposed: bool
) -> Tensor:
    """Multiplies each group of `a`'s rows by a 4-bit matrix, [depth, columns] if `is_transposed`, or [columns, depth].

    Each weight is decoded in registers, to the same value that its format decodes it to. All tensors are contiguous.
    """
    (rows, depth), groups, block_size = a.shape, len(codes), 2 * codes.shape[2] // scales.shape[2]
    if is_transposed:
        columns, tiles = 2 * codes.shape[2], (_TILE_ROWS, block_size, _tile(depth, _TILE_DEPTH_BYTES // a.itemsize))
    else:
        columns, tiles = codes.shape[1], (_TILE_ROWS, _tile(codes.shape[1], _TILE_CODED_COLUMNS), block_size)
    out = a.new_empty(rows, columns)
    _grouped_codes[_grid(rows, groups, columns, tiles[1])](
        *(a, codes, scales, _table(levels, a.device, a.dtype), out, ends),
        *(groups, triton.next_power_of_2(groups), columns, depth, is_transposed, *tiles),
        **_LAUNCH,
    )
    return out


def _by_rows(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of `a`'s rows by its matrix in `b`, [groups, depth, columns]."""
    rows, (groups, depth, columns) = len(a), b.shape
    tiles = _TILE_ROWS, _tile(columns, _TILE_COLUMNS), _tile(depth, _TILE_DEPTH_BYTES // a.itemsize)
    out = a.new_empty(rows, columns)
    _grouped_rows[_grid(rows, groups, columns, tiles[1])](
        *(a, b, out, ends),
        *(groups, triton.next_power_of_2(groups), columns, depth, *a.stride(), *b.stride(), *tiles),
        **_LAUNCH,
    )
    return out


def _by_depth(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each group of `a`'s columns by the same group of `b`'s rows. An empty group gives zeros."""
    rows, columns = len(a), b.shape[1]
    tiles = _tile(rows, _TILE_ROWS), _tile(columns, _TILE_COLUMNS), _TILE_DEPTH_BYTES // a.itemsize
    out = a.new_empty(len(ends), rows, columns)
    _grouped_depth[(triton.cdiv(rows, tiles[0]) * triton.cdiv(columns, tiles[1]), len(ends))](
        *(a, b, out, ends),
        *(rows, columns, *a.stride(), *b.stride(), *tiles),
        **_LAUNCH,
    )
    return out


def _grid(rows: int, groups: int, columns: int, tile_columns: int) -> tuple[int]:
    most_row_tiles = rows // _TILE_ROWS + min(groups, rows)  # each group that has rows may end in a partial tile
    return (most_row_tiles * triton.cdiv(columns, tile_columns),)


@cache  # a copy from the host at each call could not be part of a CUDA graph
def _table(levels: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return transfers.to_device(torch.tensor(levels, dtype=torch.float32, device="cpu"), device, dtype)


def _tile(size: int, largest: int) -> int:
    return max(_SMALLEST_TILE, min(largest, triton.next_power_of_2(size)))


@triton.jit
def _find_tile(
    ends: tl.tensor,
    groups: tl.constexpr,
    padded_groups: tl.constexpr,
    columns: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's group, its first row, the end of the group's rows, and its tile of columns.

    A launch has more programs than most routings need. The spare ones get no rows.
    """
    # Programs that run together take 16 tiles of rows in turn, so that they share the weights in the L2 cache.
    program, column_tiles = tl.program_id(0), (columns + tile_columns - 1) // tile_columns
    row_tile, column_tile = tl.swizzle2d(
        program // column_tiles, program % column_tiles, tl.num_programs(0) // column_tiles, column_tiles, 16
    )

    # Tiles of rows are numbered through all groups.
    each = tl.arange(0, padded_groups)
    last_rows = tl.load(ends + each, each < groups, 0)
    first_rows = tl.load(ends + each - 1, (each > 0) & (each < groups), 0)
    tiles = (last_rows - first_rows + tile_rows - 1) // tile_rows
    is_earlier = tl.cumsum(tiles, 0) <= row_tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    start = tl.load(ends + group - 1, (group > 0) & (group < groups), 0)
    start += (row_tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * tile_rows
    return group, start, tl.load(ends + group, group < groups, 0), column_tile


@triton.jit
def _grouped_rows(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    groups: tl.constexpr,
    padded_groups: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
    a_row_stride: tl.constexpr,
    a_depth_stride: tl.constexpr,
    b_group_stride: tl.constexpr,
    b_depth_stride: tl.constexpr,
    b_column_stride: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    group, start, end, column_tile = _find_tile(ends, groups, padded_groups, columns, tile_rows, tile_columns)
    if start < end:
        row = start.to(tl.int64) + tl.arange(0, tile_rows)[:, None]
        column = column_tile * tile_columns + tl.arange(0, tile_columns)[None, :]
        inner = tl.arange(0, tile_depth)
        left = a + row * a_row_stride + inner[None, :] * a_depth_stride
        right = b + group.to(tl.int64) * b_group_stride + inner[:, None] * b_depth_stride + column * b_column_stride

        total = tl.zeros((tile_rows, tile_columns), tl.float32)
        for done in range(0, depth, tile_depth):
            is_inside = inner < depth - done
            x = tl.load(left, (row < end) & is_inside[None, :], 0.0)
            y = tl.load(right, is_inside[:, None] & (column < columns), 0.0)
            total = tl.dot(x, y, total, input_precision="ieee")  # by default, fp32 would be rounded to TF32
            left += tile_depth * a_depth_stride
            right += tile_depth * b_depth_stride
        tl.store(out + row * columns + column, total.to(out.dtype.element_ty), (row < end) & (column < columns))


@triton.jit
def _grouped_codes(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    groups: tl.constexpr,
    padded_groups: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
    is_transposed: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    group, start, end, column_tile = _find_tile(ends, groups, padded_groups, columns, tile_rows, tile_columns)
    if start < end:
        row = start.to(tl.int64) + tl.arange(0, tile_rows)[:, None]
        column = column_tile * tile_columns + tl.arange(0, tile_columns)
        total = tl.zeros((tile_rows, tile_columns), tl.float32)
        for done in range(0, depth, tile_depth):
            inner = done + tl.arange(0, tile_depth)
            x = tl.load(a + row * depth + inner[None, :], (row < end) & (inner[None, :] < depth), 0.0)
            if is_transposed:
                y = _decoded(codes, scales, levels, group, inner, column_tile, depth, columns, tile_columns)
            else:
                y = _decoded(codes, scales, levels, group, column, done // tile_depth, columns, depth, tile_depth).T
            total = tl.dot(x, y.to(x.dtype), total, input_precision="ieee")
        is_inside = (row < end) & (column[None, :] < columns)
        tl.store(out + row * columns + column[None, :], total.to(out.dtype.element_ty), is_inside)


@triton.jit
def _decoded(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    block_size: tl.constexpr,
) -> tl.tensor:
    """Decodes one block of some rows of a group's stored matrix, in fp32."""
    place = (group.to(tl.int64) * rows + row[:, None]) * (columns // block_size) + block
    is_inside = row[:, None] < rows
    pairs = tl.load(codes + place * (block_size // 2) + tl.arange(0, block_size // 2)[None, :], is_inside, 0)
    unit = tl.interleave(tl.load(levels + (pairs >> 4)), tl.load(levels + (pairs & 15))).to(tl.float32)
    return unit * tl.load(scales + place, is_inside, 0.0).to(tl.float32)


@triton.jit
def _grouped_depth(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    a_row_stride: tl.constexpr,
    a_depth_stride: tl.constexpr,
    b_depth_stride: tl.constexpr,
    b_column_stride: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    row_tiles, column_tiles = (rows + tile_rows - 1) // tile_rows, (columns + tile_columns - 1) // tile_columns
    program, group = tl.program_id(0), tl.program_id(1)
    row_tile, column_tile = tl.swizzle2d(program // column_tiles, program % column_tiles, row_tiles, column_tiles, 16)
    start, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    row = row_tile * tile_rows + tl.arange(0, tile_rows)[:, None]
    column = column_tile * tile_columns + tl.arange(0, tile_columns)[None, :]
    inner = tl.arange(0, tile_depth)
    left = a + row * a_row_stride + (start.to(tl.int64) + inner[None, :]) * a_depth_stride
    right = b + (start.to(tl.int64) + inner[:, None]) * b_depth_stride + column * b_column_stride

    total = tl.zeros((tile_rows, tile_columns), tl.float32)
    for done in range(start, end, tile_depth):
        is_inside = inner < end - done
        x = tl.load(left, (row < rows) & is_inside[None, :], 0.0)
        y = tl.load(right, is_inside[:, None] & (column < columns), 0.0)
        total = tl.dot(x, y, total, input_precision="ieee")
        left += tile_depth * a_depth_stride
        right += tile_depth * b_depth_stride
    place = (group.to(tl.int64) * rows + row) * columns + column
    tl.store(out + place, total.to(out.dtype.element_ty), (row < rows) & (column < columns))
