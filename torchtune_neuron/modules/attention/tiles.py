"""Chooses tile sizes for FlexAttention's kernels: the largest that fit a GPU's shared memory, for any head size."""

from typing import Any, NamedTuple

# The most KiB of shared memory that one block may use, by compute capability. Others have at least the default.
_SHARED_KIB, _DEFAULT_SHARED_KIB = {7.0: 96, 7.5: 64, 8.0: 163, 9.0: 227, 10.0: 227}, 99
_SCRATCH = 8 << 10  # bytes, for statistics and for moving values between warps
_NARROWEST_HEAD = 16
_MOST_SUMS = 128 * 128  # accumulators that a block keeps in registers, for each tensor that it writes


class _Tiles(NamedTuple):
    held: int  # rows that a block computes: queries, or keys in one half of backward
    streamed: int  # rows of the other operand that it loads at a time
    stages: int  # stages of the pipeline that loads the streamed rows


_ON_TENSOR_CORES = [
    _Tiles(*sizes)
    for sizes in ((128, 64, 3), (64, 64, 3), (64, 64, 2), (64, 32, 2), (32, 32, 2), (32, 16, 2), (16, 16, 1))
]
_ON_PLAIN_CORES = [_Tiles(32, 32, 1), _Tiles(16, 16, 1)]  # larger matmuls are unrolled until registers spill


def kernel_options(capability: float | None, head_dim: int, itemsize: int) -> dict[str, Any] | None:
    """Returns FlexAttention's options for a GPU, or None if no tile size fits it.

    If `capability` is None, FlexAttention chooses the tiles itself.
    """
    if capability is None:
        return {} if head_dim >= _NARROWEST_HEAD else None
    width = 1 << (head_dim - 1).bit_length()
    forward, backward = (_largest(capability, width, itemsize, held_tensors) for held_tensors in (1, 2))
    if head_dim < _NARROWEST_HEAD or not forward or not backward:
        return None
    options = {"fwd_BLOCK_M": forward.held, "fwd_BLOCK_N": forward.streamed}
    options |= {"bwd_BLOCK_N1": backward.held, "bwd_BLOCK_M1": backward.streamed}
    options |= {"bwd_BLOCK_M2": backward.held, "bwd_BLOCK_N2": backward.streamed}
    for way, tiles in (("fwd", forward), ("bwd", backward)):
        options[f"{way}_num_stages"] = tiles.stages
        options[f"{way}_num_warps"] = 8 if tiles.held * width >= _MOST_SUMS else 4
    return options


def _largest(capability: float, width: int, itemsize: int, held_tensors: int) -> _Tiles | None:
    """Returns the largest tiles that fit the GPU.

    Forward keeps the queries in shared memory and streams keys and values. Backward keeps two of its four tensors
    there, and streams the other two.
    """
    has_tensor_cores = capability >= 8 and itemsize == 2  # the cases in which Triton uses them
    for tiles in _ON_TENSOR_CORES if has_tensor_cores else _ON_PLAIN_CORES:
        # Hopper's matmuls read shared memory while they run, so each stage needs a buffer. Other GPUs need one fewer.
        buffers = tiles.stages if 9 <= capability < 12 else max(1, tiles.stages - 1)
        rows = held_tensors * tiles.held + 2 * buffers * tiles.streamed
        needed = rows * width * itemsize + 4 * tiles.held * tiles.streamed + _SCRATCH  # with a tile of scores
        if needed <= 1024 * _SHARED_KIB.get(capability, _DEFAULT_SHARED_KIB) and tiles.held * width <= _MOST_SUMS:
            return tiles
    return None
