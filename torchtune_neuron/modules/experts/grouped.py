"""Chooses the kernel for a grouped matmul."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtune_neuron.modules.formats.weight_format import WeightFormat

_ALIGNMENT = 16  # torch's grouped matmul needs a row's bytes to be a multiple of this
_HOPPER, _BLACKWELL = 9, 10  # the major compute capabilities for which torch has a kernel, in bf16 only
# Our kernel decodes a 4-bit weight again for every 64 rows. For larger groups than this, we estimate that it is faster
# to decode into memory and use torch's kernel, on the GPUs that have it.
_MOST_ROWS_FOR_CODES = 256
_SMALLEST_BLOCK = 16  # a block is one side of a tile


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor, is_tuned: bool) -> Tensor:
    """Multiplies each group of `a`'s rows by its matrix in `b`.

    If `b` is 2-D, multiplies each group of `a`'s columns by the same group of `b`'s rows instead. Where torch has no
    kernel, it waits for the device and loops over the groups. `is_tuned` replaces that loop on an NVIDIA GPU.
    """
    widths = (a.shape[0] if b.dim() == 2 else a.shape[1], b.shape[-1])
    is_aligned = not any(width * a.itemsize % _ALIGNMENT for width in widths)
    if is_tuned and a.is_cuda:
        if not (is_aligned and _torch_has_a_kernel(a)):
            from torchtune_neuron.modules.experts import triton_kernels  # only a GPU's torch comes with Triton

            return triton_kernels.grouped_mm(a, b, ends)
        if _generation(a) == _HOPPER:  # this kernel is known to write zeros for an empty group
            return torch._grouped_mm(a, b, ends)
    return _in_torch(a, b, ends) if is_aligned else _in_a_loop(a, b, ends)


def reads_codes(x: Tensor, ends: Tensor, weight_format: WeightFormat, columns: int) -> bool:
    """Whether `grouped_mm_of_codes` can multiply `x` by weights in this format, and should."""
    block = weight_format.block_size(columns)
    fits_a_tile = block >= _SMALLEST_BLOCK and block.bit_count() == 1
    if not (x.is_cuda and weight_format.levels and fits_a_tile):
        return False
    return len(x) <= _MOST_ROWS_FOR_CODES * len(ends) or not _torch_has_a_kernel(x)


def grouped_mm_of_codes(
    x: Tensor, stored: Sequence[Tensor], ends: Tensor, is_transposed: bool, weight_format: WeightFormat
) -> Tensor:
    """Multiplies each group of `x`'s rows by its 4-bit matrix. It reads nothing of a group that has no rows."""
    from torchtune_neuron.modules.experts import triton_kernels

    codes, scales = (tensor.contiguous().unflatten(0, (len(ends), -1)) for tensor in stored)
    return triton_kernels.grouped_mm_of_codes(x, codes, scales, weight_format.levels, ends, is_transposed)


def _generation(x: Tensor) -> int:
    return torch.cuda.get_device_capability(x.device)[0]


def _torch_has_a_kernel(x: Tensor) -> bool:
    return _generation(x) in (_HOPPER, _BLACKWELL) and x.dtype == torch.bfloat16


def _in_torch(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    result = torch._grouped_mm(a, b, ends)
    if b.dim() == 3 or a.is_cpu:
        return result
    # The kernels for Blackwell and ROCm leave an empty group's result uninitialised (pytorch#172439, pytorch#174314).
    is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
    return result.masked_fill_(is_empty[:, None, None], 0)


def _in_a_loop(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    starts = ends[:-1].tolist()
    if b.dim() == 2:
        return torch.stack([x @ y for x, y in zip(a.tensor_split(starts, 1), b.tensor_split(starts), strict=True)])
    return torch.cat([x @ y for x, y in zip(a.tensor_split(starts), b, strict=True)])
