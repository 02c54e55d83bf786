"""Times each C++ kernel against the eager operators that it replaces, at SmolLM2-135M's sizes.

    python scripts/benchmarks/cpu_kernels.py

A layer's time is that of its forward and backward, on a forest of 16 samples that share a prompt of 500 tokens.
"""

import os
import timeit

import numpy as np
import torch
from torch import nn

from torchtune_neuron.backends import CPU
from torchtune_neuron.config.schema import OptimizerSection
from torchtune_neuron.data import Sample, TokenSequence, build_forest
from torchtune_neuron.models.llama3 import llama3_8b
from torchtune_neuron.optim.adamw import AdamW
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.utils.compiling import PLAIN_KERNELS

HIDDEN, WIDTH, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 576, 1536, 9, 3, 64, 49_152


def both_ways(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def workloads(backend: CPU, dtype: torch.dtype) -> dict:
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "head_dim": HEAD_DIM, "vocab_size": 8}
    model = llama3_8b(**sizes, num_hidden_layers=1, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS).to(dtype)
    backend.tune(model, backend.tuned_classes(is_compiled=False))
    rows = (np.r_[np.zeros(500, int), np.full(33, row + 1)] for row in range(16))
    forest = build_forest([Sample([TokenSequence(row, np.ones(len(row), np.float32))], 0) for row in rows])
    block, slots = model.layers[0], forest.tokens.shape[1]
    rotation = model.architecture.layers[0].rope.rotation(forest.positions, dtype)
    attend, vocabulary = backend.attention(forest, dtype, model.architecture), backend.vocabulary(is_compiled=False)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype)

    q, k, v = (random(1, slots, heads, HEAD_DIM).transpose(1, 2) for heads in (HEADS, KV_HEADS, KV_HEADS))
    logits, tokens = random(256, VOCABULARY), torch.arange(256)
    found = {
        "attention": both_ways(lambda *heads: attend(*heads, block.attention), q, k, v),
        "RMSNorm": both_ways(block.mlp_norm, random(1, slots, HIDDEN)),
        "RoPE": both_ways(lambda x: block.attention._rotated(x, rotation), random(1, slots, HEADS, HEAD_DIM)),
        "gate": both_ways(block.mlp._gated, random(1, slots, WIDTH), random(1, slots, WIDTH)),
        "cross-entropy": lambda: vocabulary.cross_entropy(logits, tokens, None),
    }
    if dtype == torch.bfloat16:
        weight = nn.Parameter(random(VOCABULARY, HIDDEN))
        weight.grad = torch.randn_like(weight)
        placement = Placement(backend, MeshShape())
        optimizer = AdamW({"weight": weight}, {}, OptimizerSection(lr=1e-4), placement, 0, False)
        optimizer.begin(1, 1, None)
        found["AdamW"] = lambda: optimizer.update(["weight"])
    return found


def main() -> None:
    backend = CPU()
    backend.start(with_process_group=False)
    for dtype in (torch.float32, torch.bfloat16):
        times: dict[str, list[float]] = {}
        for is_plain in ("1", "0"):
            os.environ[PLAIN_KERNELS] = is_plain
            for name, work in workloads(backend, dtype).items():
                times.setdefault(name, []).append(1000 * min(timeit.repeat(work, number=1, repeat=10)))
        for name, (eager, fused) in times.items():
            print(f"{dtype!s:15}{name:14}{eager:7.2f} ms eager{fused:7.2f} ms fused{eager / fused:5.1f}x", flush=True)


if __name__ == "__main__":
    main()
