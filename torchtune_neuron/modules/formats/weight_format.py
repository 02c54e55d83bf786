"""The interface of a weight format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class WeightFormat(ABC):
    """How a linear layer stores its weight in memory: as one or more tensors, which decode to a matrix.

    Each stored tensor has one row for each row of the weight, and rows are encoded independently, so every format can
    be sharded and fused by rows. Within a row, each block of `block_size` weights is encoded independently into an
    equal number of each stored tensor's columns, so tensor parallelism can split a row between two blocks.

    The defaults suit a frozen, quantized weight.
    """

    name: ClassVar[str]  # its name in `FORMATS`, in a config, and in an adapter's folder
    is_exact: ClassVar[bool] = False  # whether the matrix equals the weight that was encoded
    # Whether autograd may keep the matrix. If not, backward decodes it again, and the stored tensors get no gradient.
    keeps_matrix: ClassVar[bool] = False
    decoding_bytes: ClassVar[float] = 0  # the temporary memory that `matrix` needs for each weight, beside its result
    # What each 4-bit code stands for, if the stored tensors are two codes a byte (the first in the high bits) and a
    # scale for each block. A GPU's kernel for experts can read such a format without decoding it first.
    levels: ClassVar[tuple[float, ...]] = ()

    @abstractmethod
    def empty(self, weight: Tensor) -> dict[str, Tensor]:
        """Returns the stored tensors for `weight` by name, with their shapes and dtypes. Their values are not used."""

    @abstractmethod
    def block_size(self, columns: int) -> int:
        """Returns how many neighbouring weights are encoded together, in a row of that length."""

    @abstractmethod
    def encode(self, name: str, weight: Tensor, block_size: int) -> Tensor:
        """Returns the values of the stored tensor `name`. `weight` may be any part that consists of whole blocks."""

    @abstractmethod
    def matrix(self, stored: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Decodes the stored tensors, or one shard of each. They are in the order in which `empty` returns them."""

    def round_trip(self, weight: Tensor) -> Tensor:
        """Returns the matrix, in fp32, that a layer computes with after it has loaded these whole rows."""
        block_size = self.block_size(weight.shape[1])
        stored = [self.encode(name, weight, block_size) for name in self.empty(weight.to("meta"))]
        return self.matrix(stored, torch.float32)

    def can_split(self, columns: int, shards: int) -> bool:
        """Whether a row can be cut into that many equal shards without cutting a block."""
        return columns // shards % self.block_size(columns) == 0

    def bytes_per_weight(self, columns: int, itemsize: int) -> float:
        """Returns the memory stored for each weight, in a model whose dtype takes `itemsize` bytes."""
        row = torch.empty(1, columns, dtype=torch.float32 if itemsize == 4 else torch.bfloat16, device="meta")
        return sum(tensor.nbytes for tensor in self.empty(row).values()) / columns

    def matmul_bytes(self, itemsize: int, *, in_slices: bool) -> float:
        """Returns the extra memory for each weight while a layer runs.

        `in_slices` is true for experts, whose weights are decoded a slice at a time.
        """
        return itemsize if in_slices else itemsize + self.decoding_bytes
