"""Dequantizes weights that are stored in FP8, MXFP4, W4A16 or bitsandbytes' 4-bit formats.

Reading such a weight returns fp32 values. Its stored dtype is reported as bf16, so exports are written in bf16.
"""

import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.tensor_files import Entry, Region
from torchtune_neuron.utils.errors import UserError

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BNB_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")


def dequantized(stored: dict[str, Entry], settings: dict[str, Any], origin: object) -> dict[str, Entry]:
    """Replaces each group of tensors that encodes a weight by that weight. `settings` is `quantization_config`."""
    entries = {name: entry for name, entry in stored.items() if not name.endswith(("activation_scale", ".input_scale"))}
    for name, entry in stored.items():
        try:
            if entry.dtype in _FP8:
                entries[name] = _fp8(entry, entries.pop(f"{name}_scale_inv"), settings.get("weight_block_size"))
            elif name.endswith("_blocks") and entry.dtype == torch.uint8:
                weight = name.removesuffix("_blocks")
                entries[weight] = _mxfp4(entries.pop(name), entries.pop(f"{weight}_scales"))
            elif name.endswith(".weight_packed") and entry.dtype == torch.int32:
                weight = name.removesuffix("_packed")
                entries.pop(f"{weight}_shape", None)
                entries[weight] = _w4a16(entries.pop(name), entries.pop(f"{weight}_scale"))
            elif state := _BNB_STATE.fullmatch(name):
                metadata = json.loads(entries.pop(name).read(()).numpy().tobytes())
                kinds = ["absmax", "quant_map"]
                if "nested_offset" in metadata:
                    kinds += ["nested_absmax", "nested_quant_map"]
                parts = {kind: entries.pop(f"{state[1]}.{kind}") for kind in kinds}
                entries[state[1]] = _bitsandbytes(entries[state[1]], parts, metadata)
        except KeyError as error:
            raise UserError(f"{origin} contains the quantized tensor {name}, but not {error}.") from None
        except (ValueError, TypeError) as error:
            raise UserError(f"{origin}: the quantized tensor {name} cannot be read: {error}.") from None
    return entries


def _entry(shape: tuple[int, ...], rows: Callable[[int, int], Tensor]) -> Entry:
    def read(region: Region) -> Tensor:
        return rows(*(region[0] if region else slice(None)).indices(shape[0])[:2])

    return Entry(shape, torch.bfloat16, read)


def _fp8(weight: Entry, scales: Entry, block: list[int] | None) -> Entry:
    """Decodes FP8. Each matrix, alone or in a stack of experts, has either one scale or one scale per block."""
    *stack, height, width = weight.shape
    is_single = math.prod(scales.shape) == math.prod(stack)
    tall, wide = (height, width) if is_single else block or (128, 128)
    grid = (*stack, -(-height // tall), -(-width // wide))
    if not is_single and scales.shape != grid:
        raise ValueError(f"its scales are {list(scales.shape)}, where blocks of {tall} x {wide} need {list(grid)}")

    def rows(start: int, stop: int) -> Tensor:
        by_block = scales.read(()).float().view(grid)
        if stack:
            by_row = by_block[start:stop, torch.arange(height) // tall]
        else:
            by_row = by_block[torch.arange(start, stop) // tall]
        return weight.read((slice(start, stop),)).float().mul_(by_row[..., torch.arange(width) // wide])

    return _entry(weight.shape, rows)


def _mxfp4(blocks: Entry, scales: Entry) -> Entry:
    """Decodes MXFP4. Each block of 32 inputs has a power-of-two scale. A byte has two values, low nibble first."""
    if len(blocks.shape) != 4 or scales.shape != blocks.shape[:3]:
        raise ValueError(f"its scales are {list(scales.shape)} and its blocks {list(blocks.shape)}")
    experts, outputs, count, size = blocks.shape

    def rows(start: int, stop: int) -> Tensor:
        levels, region = torch.tensor([*_E2M1, *(-level for level in _E2M1)]), (slice(start, stop),)
        values = _unpacked(blocks.read(region), torch.cartesian_prod(levels, levels).flip(1)).flatten(3)
        return values.mul_((scales.read(region).float() - 127).exp2()[..., None]).flatten(2).mT

    return _entry((experts, count * size * 2, outputs), rows)


def _w4a16(packed: Entry, scales: Entry) -> Entry:
    """Decodes compressed-tensors' 4-bit integers. Each is stored plus 8, low nibble first, with a scale per group."""
    height, width = packed.shape[0], 8 * packed.shape[-1]
    if len(scales.shape) != 2 or scales.shape[0] != height or width % scales.shape[1]:
        raise ValueError(f"its scales are {list(scales.shape)} and its codes {list(packed.shape)}")

    def rows(start: int, stop: int) -> Tensor:
        levels, region = torch.arange(-8.0, 8.0), (slice(start, stop),)
        codes = packed.read(region).contiguous().view(torch.uint8)
        values = _unpacked(codes, torch.cartesian_prod(levels, levels).flip(1)).view(len(codes), scales.shape[1], -1)
        return values.mul_(scales.read(region).float()[..., None]).flatten(1)

    return _entry((height, width), rows)


def _bitsandbytes(codes: Entry, parts: dict[str, Entry], metadata: dict[str, Any]) -> Entry:
    """Decodes NF4 or FP4. The flattened weight has two codes per byte, high nibble first, and one scale per block."""
    shape, block = tuple(metadata["shape"]), metadata["blocksize"]
    count, width = math.prod(shape), math.prod(shape[1:])
    blocks = -(-count // block)
    if math.prod(codes.shape) * codes.dtype.itemsize != -(-count // 2) or parts["absmax"].shape != (blocks,):
        raise ValueError(f"its codes and scales do not fit its shape, {list(shape)}")
    scales_of = None
    if "nested_offset" in metadata:
        scales_of = partial(_nested_scales, parts, metadata["nested_blocksize"], metadata["nested_offset"])

    def rows(start: int, stop: int) -> Tensor:
        first, last = start * width // block, -(-stop * width // block)
        levels, scales = parts["quant_map"].read(()).float(), scales_of() if scales_of else parts["absmax"].read(())
        packed = codes.read(()).flatten().view(torch.uint8)[first * block // 2 : last * block // 2]
        values = _unpacked(packed, torch.cartesian_prod(levels, levels)).flatten()
        values = values.mul_(scales[first:last].repeat_interleave(block)[: len(values)])
        return values[start * width - first * block : stop * width - first * block].view(stop - start, *shape[1:])

    return _entry(shape, rows)


def _nested_scales(parts: dict[str, Entry], block: int, offset: float) -> Tensor:
    """Decodes scales that are themselves quantized, to 8 bits."""
    unit = parts["nested_quant_map"].read(())[parts["absmax"].read(()).int()]
    return unit * parts["nested_absmax"].read(()).repeat_interleave(block)[: len(unit)] + offset


def _unpacked(packed: Tensor, pairs: Tensor) -> Tensor:
    return torch.nn.functional.embedding(packed.int(), pairs)
