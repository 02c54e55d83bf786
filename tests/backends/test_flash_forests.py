"""Forests through Trainium's flash kernels, against the dense mask."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.nki import stand_in_kernels
from torchtune_neuron.data import Sample, TokenSequence
from torchtune_neuron.forest.forest import Shape, build_forest
from torchtune_neuron.forest.packing import Packer
from torchtune_neuron.forest.passes import slots_needed
from torchtune_neuron.modules.attention.dense import DenseAttention
from torchtune_neuron.modules.attention.runs import RunAttention, key_runs


def branching_samples(draw, count):
    """Each sample continues a prefix of an earlier one, so trees are deep, and some samples are prefixes or copies."""
    rows = [[]]
    for _ in range(count):
        parent = draw.choice(rows)[:70]
        rows.append(
            parent[: draw.choice([len(parent), draw.randint(0, 70)])] + draw.choices(range(9), k=draw.randint(2, 25))
        )
    return [
        Sample([TokenSequence(np.array(row), np.r_[0, np.ones(len(row) - 1)])], n) for n, row in enumerate(rows[1:])
    ]


def path_of(forest, slot):
    ends = forest.subtree_end[0, : slot + 1]
    return forest.tokens[0, : slot + 1][ends > slot].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_equal_the_dense_masks(seed):
    draw = random.Random(seed)
    calls, window, samples = seed % 4 + 1, draw.choice([None, 1, 7, 30]), branching_samples(draw, 6 + seed % 4 * 3)
    forest = build_forest(
        samples, most_runs=calls, pad=lambda shape: shape._replace(slots=512 * -(-shape.slots // 512))
    )
    for slot, token, sequence in zip(
        *(x[0].tolist() for x in (*forest.targets[:2], forest.targets.sequence)), strict=True
    ):
        path = [*path_of(forest, slot), token]
        assert path == samples[sequence].sequences[0].tokens[: len(path)].tolist()

    layer = SimpleNamespace(window=window, scale=0.4, cap=None, sinks=None, repeats_kv_heads=False, sees_ahead=False)
    generator, width = torch.Generator().manual_seed(seed), forest.tokens.shape[1]
    q, k, v, weights = (2 * torch.randn(1, heads, width, 8, generator=generator) for heads in (4, 2, 2, 4))
    inputs, results = [tensor.requires_grad_() for tensor in (q, k, v)], []
    flash = RunAttention(forest.positions, calls, [window], stand_in_kernels(), torch.device("cpu"))
    for attend in (flash, DenseAttention(forest.positions, forest.subtree_end)):
        out = attend(*inputs, layer)
        results.append([out, *torch.autograd.grad(out, inputs, weights)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def test_two_runs_share_a_system_prompt_and_three_a_pairs_prompt_too():
    def sequence(*parts):
        tokens = np.concatenate([np.full(30, part) for part in parts])
        return TokenSequence(tokens, np.r_[0, np.ones(len(tokens) - 1)])

    pairs = [Sample([sequence(0, prompt, answer) for answer in (7, 8)]) for prompt in (1, 2, 3)]
    sizes = [slots_needed(pairs, most_runs=runs) for runs in (1, 2, 3, None)]
    assert sizes == [6 * 89, 30 + 5 * 30 + 6 * 29, 30 + 3 * 30 + 6 * 29, sizes[2]]
    with pytest.raises(ValueError, match="more than 2 runs"):
        key_runs(build_forest(pairs).positions[0].numpy(), 2, None)


@pytest.mark.parametrize("seed", range(8))
def test_every_pass_fits_the_fixed_shape(seed):
    samples, shape = branching_samples(random.Random(seed), 60), Shape(1, 256, 384, 384, 384)
    packer = Packer(packing="tree", tokens_per_pass=256, max_seq_len=99, data_ranks=3, shape=shape, most_runs=2)
    passes = packer.pack(samples).passes
    assert sorted(sample.index for one_pass in passes for sample in one_pass) == list(range(60))
    assert len(passes) % 3 == 0
    assert {packer.forest(one_pass).tokens.shape for one_pass in passes} == {(1, 256)}
