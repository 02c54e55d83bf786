"""The usual format: the weight itself, in the model's dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchtune_neuron.modules.formats.weight_format import WeightFormat


class Plain(WeightFormat):
    name = "plain"
    is_exact = True
    keeps_matrix = True

    def empty(self, weight: Tensor) -> dict[str, Tensor]:
        return {"weight": weight}

    def block_size(self, columns: int) -> int:
        return 1

    def encode(self, name: str, weight: Tensor, block_size: int) -> Tensor:
        return weight

    def matrix(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return stored[0].to(dtype)

    def matmul_bytes(self, itemsize: int, *, in_slices: bool) -> float:
        return 0
