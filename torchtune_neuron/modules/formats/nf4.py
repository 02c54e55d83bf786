"""4-bit NormalFloat (Dettmers et al. 2023): two codes a byte, and a bf16 scale for each block of a row."""

import itertools
import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.modules.formats.weight_format import WeightFormat
from torchtune_neuron.utils import transfers

BLOCK = 64
_FITS_THE_CACHE = 1 << 18  # weights


def _quantiles(count: int) -> list[float]:
    """Returns evenly spaced quantiles of the upper half of a normal distribution, scaled so that the largest is 1."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    values = [NormalDist().inv_cdf(0.5 + (edge - 0.5) * step / count) for step in range(1, count + 1)]
    return [value / values[-1] for value in values]


LEVELS = (*(-value for value in reversed(_quantiles(7))), 0.0, *_quantiles(8))
_PAIRS = torch.from_numpy(np.array(list(itertools.product(LEVELS, repeat=2)), np.float32))  # by byte


class NF4(WeightFormat):
    name = "nf4"
    decoding_bytes = 2  # an int32 index for each pair of weights
    levels = LEVELS

    def empty(self, weight: Tensor) -> dict[str, Tensor]:
        rows, columns = weight.shape
        # Scales are always rounded to bf16, but an fp16 model stores them in fp16: on a GPU without bf16, Inductor does
        # not compile a graph that has a bf16 input.
        dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
        return {
            "codes": weight.new_empty(rows, columns // 2, dtype=torch.uint8),
            "scales": weight.new_empty(rows, columns // self.block_size(columns), dtype=dtype),
        }

    def block_size(self, columns: int) -> int:
        return math.gcd(columns, BLOCK)

    def encode(self, name: str, weight: Tensor, block_size: int) -> Tensor:
        return codes_of(weight, block_size) if name == "codes" else scales_of(weight, block_size)

    def matrix(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = stored
        return dequantize(codes, scales, dtype)


def scales_of(weight: Tensor, block: int) -> Tensor:
    return weight.unflatten(1, (-1, block)).abs().amax(-1).to(torch.bfloat16)


def codes_of(weight: Tensor, block: int) -> Tensor:
    rows = max(1, _FITS_THE_CACHE // max(1, weight.shape[1]) if weight.is_cpu else len(weight))
    nearest = torch.cat([_nearest_levels(part, block) for part in weight.split(rows)])
    return nearest[:, 0::2] * 16 + nearest[:, 1::2]


def _nearest_levels(weight: Tensor, block: int) -> Tensor:
    levels = torch.tensor(LEVELS, device=weight.device)
    edges = (levels[1:] + levels[:-1]) / 2
    unit = weight.float().unflatten(1, (-1, block)) / scales_of(weight, block).float().clamp(min=1e-30)[..., None]
    if not weight.is_cpu:
        return torch.bucketize(unit, edges, out_int32=True).flatten(1).to(torch.uint8)
    # A CPU counts the edges below a value in vectors, several times faster than it searches them one value at a time.
    below, is_below = torch.zeros_like(unit), torch.empty_like(unit)
    for edge in edges:
        below += torch.gt(unit, edge, out=is_below)
    return below.flatten(1).to(torch.uint8)


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    pairs = transfers.to_device(_PAIRS, codes.device, dtype)
    unit = torch.nn.functional.embedding(codes.int(), pairs).view(*scales.shape, -1)
    return unit.mul_(scales.to(dtype)[..., None]).flatten(1)
