"""What each value of `dtype` means."""

from typing import NamedTuple

import torch


class Precision(NamedTuple):
    trained: torch.dtype  # of the weights that are trained
    computed: torch.dtype  # of the layers' matmuls


PRECISIONS = {
    "fp32": Precision(torch.float32, torch.float32),
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "mixed": Precision(torch.float32, torch.bfloat16),
    "fp16": Precision(torch.float32, torch.float16),
}
