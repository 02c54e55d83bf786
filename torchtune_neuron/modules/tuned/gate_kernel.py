"""A Triton kernel for a gated MLP's backward: the down projection's matmul, and then the gate's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Two programs fit one of an H100's processors, so that one can multiply while the other reads and writes.
_TILE_ROWS, _TILE_COLUMNS, _TILE_DEPTH = 128, 128, 64
_LAUNCH = {"num_warps": 8, "num_stages": 3, "maxnreg": 128}


def gate_gradient(grad: Tensor, weight: Tensor, inner: Tensor, activation: str) -> Tensor:
    """Returns the gradient with respect to `inner`, [rows, 2 x width], which is the gate beside the up projection.

    `grad`, [rows, hidden], is the gradient of the MLP's output, and `weight`, [hidden, width], is the down
    projection's. All three are contiguous.
    """
    rows, (hidden, width), out = len(grad), weight.shape, torch.empty_like(inner)
    _matmul_then_gate[(triton.cdiv(rows, _TILE_ROWS) * triton.cdiv(width, _TILE_COLUMNS),)](
        *(grad, weight, inner, out, rows),
        *(hidden, width, activation, _TILE_ROWS, _TILE_COLUMNS, _TILE_DEPTH),
        **_LAUNCH,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul_then_gate(
    grad: tl.tensor,
    weight: tl.tensor,
    inner: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    hidden: tl.constexpr,
    width: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    # Programs that run together take 16 tiles of rows in turn, so that they share the weights in the L2 cache.
    program, column_tiles = tl.program_id(0), (width + tile_columns - 1) // tile_columns
    row_tile, column_tile = tl.swizzle2d(
        program // column_tiles, program % column_tiles, tl.num_programs(0) // column_tiles, column_tiles, 16
    )
    # Only these two offsets can exceed 32 bits.
    first_row = row_tile.to(tl.int64) * tile_rows
    grad, start = grad + first_row * hidden, first_row * 2 * width
    row, depth = tl.arange(0, tile_rows)[:, None], tl.arange(0, tile_depth)
    column = column_tile * tile_columns + tl.arange(0, tile_columns)[None, :]
    has_row = row < rows - row_tile * tile_rows

    total = tl.zeros((tile_rows, tile_columns), tl.float32)
    for done in range(0, hidden, tile_depth):
        has_depth = depth < hidden - done
        x = tl.load(grad + done + (row * hidden + depth[None, :]), has_row & has_depth[None, :], 0.0)
        y = tl.load(
            weight + done * width + (depth[:, None] * width + column), has_depth[:, None] & (column < width), 0.0
        )
        total = tl.dot(x, y, total)

    # The product is rounded as cuBLAS's would be. It is then used a half at a time, which takes fewer registers.
    halves = tl.split(total.to(out.dtype.element_ty).reshape(tile_rows, 2, tile_columns // 2).permute(0, 2, 1))
    for half in tl.static_range(2):
        own = column_tile * tile_columns + half * (tile_columns // 2) + tl.arange(0, tile_columns // 2)[None, :]
        place, is_inside = row * 2 * width + own, has_row & (own < width)
        gate = tl.load(inner + start + place, is_inside, 0.0).to(tl.float32)
        up = tl.load(inner + start + width + place, is_inside, 0.0).to(tl.float32)
        value, slope = _activation(gate, activation)
        grad_product = halves[half].to(tl.float32)
        tl.store(out + start + place, (grad_product * up * slope).to(out.dtype.element_ty), is_inside)
        tl.store(out + start + width + place, (grad_product * value).to(out.dtype.element_ty), is_inside)


@triton.jit
def _activation(x: tl.tensor, name: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the activation and its derivative. Both SiLU and GELU's tanh form are `x * sigmoid(z)`, for some `z`."""
    if name == "silu":
        z, z_slope = x, 1.0
    else:
        tl.static_assert(name == "gelu_tanh")
        scale: tl.constexpr = 1.5957691216057308  # 2 * sqrt(2 / pi)
        z, z_slope = scale * (x + 0.044715 * x * x * x), scale * (1 + 3 * 0.044715 * x * x)
    share = tl.sigmoid(z)
    return x * share, share + x * share * (1 - share) * z_slope
