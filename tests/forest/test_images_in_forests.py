"""Images in forests: what merges, which feature each slot takes, and what each slot sees on every kernel."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from torchtune_neuron.forest import PlacedImage, Sample, TokenSequence, build_forest
from torchtune_neuron.forest.packing import Packer
from torchtune_neuron.forest.passes import slots_needed
from torchtune_neuron.forest.slots import parents_of
from torchtune_neuron.modules.attention import blocks, flex
from torchtune_neuron.modules.attention.dense import CausalAttention, DenseAttention
from torchtune_neuron.modules.attention.native import NativeForestAttention
from torchtune_neuron.native import library

PLACEHOLDER = 3


@dataclass(frozen=True)
class Picture:
    key: str
    grid: tuple[int, int]

    @property
    def tokens(self):
        return self.grid[0] * self.grid[1]


PICTURES = [Picture("a", (2, 3)), Picture("b", (2, 3)), Picture("c", (1, 1)), Picture("d", (9, 17))]


def sequence_of(*parts):
    """Each part is a picture or a list of token ids. All text is trained on."""
    tokens, weights, images = [], [], []
    for part in parts:
        is_image = isinstance(part, Picture)
        if is_image:
            images.append(PlacedImage(part, len(tokens) + np.arange(part.tokens)))
        tokens += [PLACEHOLDER] * part.tokens if is_image else part
        weights += [0] * part.tokens if is_image else [1] * len(part)
    return TokenSequence(np.array(tokens), np.array([0, *weights[1:]], np.float32), images=tuple(images))


def random_samples(seed, count=14):
    """Draws from few parts, so that sequences share, and part ways before, between and after their images."""
    draw = np.random.default_rng(seed)
    parts = [*PICTURES, [1], [2, 1], [PLACEHOLDER] * 6, list(range(4, 45))]
    rows = [[parts[part] for part in draw.integers(len(parts), size=draw.integers(1, 5))] for _ in range(count)]
    return [Sample([sequence_of(*row, draw.integers(9, size=2).tolist())], index) for index, row in enumerate(rows)]


def paths_of(forest, samples):
    """Yields each sequence with its row, and the slot of each of its inputs."""
    for index, sample in enumerate(samples):
        row, last = np.argwhere(((forest.targets.sequence == index) & (forest.targets.weight > 0)).numpy())[-1]
        parents, path = parents_of(forest.positions[row].numpy()), [int(forest.targets.slot[row, last])]
        while parents[path[-1]] >= 0:
            path.append(parents[path[-1]])
        yield sample.sequences[0], row, np.array(path[::-1])


def alone(sequence):
    """Returns each input's feature, M-RoPE positions and first query, worked out token by token."""
    features, rope, starts, following = [], [], [], 0
    images = {each.at[0]: each.image for each in sequence.images}
    while (depth := len(features)) < len(sequence.inputs):
        image = images.get(depth)
        for cell, (row, column) in enumerate(np.ndindex(image.grid if image else (1, 1))):
            features.append(image and (image.key, cell))
            rope.append([following, following + row, following + column])
            starts.append(depth)
        following += max(image.grid) if image else 1
    return features, rope, starts


@pytest.mark.parametrize("packing", ["tree", "none", "concat"])
def test_every_sequence_has_its_own_features_and_positions_however_it_is_packed(packing):
    for seed in range(12):
        packer = Packer(packing=packing, tokens_per_pass=[1, 400, 9000][seed % 3], max_seq_len=700, slot_multiple=8)
        samples = random_samples(seed)
        passes = packer.pack(samples).passes
        placed = [sum(len(s.sequences[0].images) for s in each) for each in (samples, *passes)]
        assert placed[0] == sum(placed[1:])
        for one_pass in passes:
            forest = packer.forest(one_pass)
            if not any(sample.sequences[0].images for sample in one_pass):
                assert forest.media is forest.rope_positions is forest.span_start is None
                continue
            media, width = forest.media, forest.tokens.shape[1]
            features = [(image.key, cell) for image in media.images for cell in range(image.tokens)]
            taken = dict(zip(media.slots.tolist(), (features[row] for row in media.rows), strict=True))
            assert len(taken) == len(media.slots)
            assert len(set(features)) == len(features)
            for sequence, row, path in paths_of(forest, one_pass):
                own_features, rope, starts = alone(sequence)
                assert [taken.get(row * width + slot) for slot in path] == own_features
                assert forest.rope_positions[:, row, path].T.tolist() == rope
                assert forest.span_start[row, path].tolist() == path[starts].tolist()
                assert all(np.ptp(path[each.at]) == len(each.at) - 1 for each in sequence.images)


def test_rows_share_the_slots_of_one_image_and_never_those_of_two():
    a, b = PICTURES[:2]
    for images, slots in (((a, a), 1 + 6 + 2), ((a, b), 1 + 12 + 2), ((a, [PLACEHOLDER] * 6), 1 + 12 + 2)):
        samples = [Sample([sequence_of([1], image, [4 + index, 7])]) for index, image in enumerate(images)]
        assert build_forest(samples).tokens.shape[1] == slots_needed(samples) == slots


def test_an_image_after_the_last_trained_token_is_left_out():
    assert build_forest([Sample([sequence_of([1, 2], PICTURES[0])])]).media is None


def layer_with(**settings):
    return SimpleNamespace(cap=None, scale=0.3, repeats_kv_heads=False, sinks=None, **settings)


def with_gradients(attend, inputs, grad_out):
    leaves = [each.clone().requires_grad_() for each in inputs]
    out = attend(*leaves)
    return out, *torch.autograd.grad(out, leaves, grad_out)


def mask_of(forest, samples, window, sees_ahead):
    """Builds [b, 1, n, n] from each sequence alone. Padding sees itself."""
    rows, width = forest.tokens.shape
    mask = torch.eye(width, dtype=torch.bool).repeat(rows, 1, 1, 1)
    for sequence, row, path in paths_of(forest, samples):
        depths = np.arange(len(path))
        firsts = np.array(alone(sequence)[2]) if sees_ahead else depths
        seen = (firsts <= depths[:, None]) & (depths[:, None] - depths < (window or width))
        mask[row, 0, path[:, None], path] = torch.from_numpy(seen)
    return mask


@pytest.mark.parametrize("kind", [DenseAttention, blocks.BlockAttention, NativeForestAttention, CausalAttention])
def test_the_slots_of_an_image_see_each_other_only_in_the_layers_that_see_ahead(kind):
    if kind is NativeForestAttention and not library.is_available():
        pytest.skip("needs a C++ compiler")
    for seed in range(3):
        share = kind is not CausalAttention and seed > 0
        samples = random_samples(seed, 12 if share else 4)
        forest = build_forest(samples, share=share)
        ends = () if kind is CausalAttention else (forest.subtree_end,)
        attend = kind(forest.positions, *ends, forest.span_start)
        noise = torch.Generator().manual_seed(seed)
        *inputs, grad_out = torch.randn(4, len(forest.tokens), 2, forest.tokens.shape[1], 8, generator=noise)
        is_real = (forest.positions > 0) | (forest.subtree_end > torch.arange(forest.tokens.shape[1]) + 1)
        for window, sees_ahead in ((None, True), (None, False), (20, True)):
            layer, mask = layer_with(window=window, sees_ahead=sees_ahead), mask_of(forest, samples, window, sees_ahead)

            def ours(*qkv, attend=attend, layer=layer, is_real=is_real):
                return attend(*qkv, layer) * is_real[:, None, :, None]

            def theirs(*qkv, mask=mask, is_real=is_real):
                out = torch.nn.functional.scaled_dot_product_attention(*qkv, mask, scale=0.3)
                return out * is_real[:, None, :, None]

            torch.testing.assert_close(
                *(with_gradients(f, inputs, grad_out) for f in (ours, theirs)), atol=2e-5, rtol=0
            )


@pytest.mark.parametrize("window", [None, 20])
def test_flex_tiles_cover_what_an_image_sees_ahead(window):
    ahead = 0
    for seed in range(4):
        samples = random_samples(seed)
        forest = build_forest(samples, pad=lambda shape: shape._replace(slots=-(-shape.slots // flex.TILE) * flex.TILE))
        seen, slots = mask_of(forest, samples, window, True)[0, 0], torch.arange(forest.tokens.shape[1])
        mask = flex.block_mask(forest.positions, forest.subtree_end, window, forest.span_start)
        assert torch.equal(mask.mask_mod(0, 0, slots[:, None], slots), seen)
        tiles = seen.unflatten(0, (-1, flex.TILE)).unflatten(2, (-1, flex.TILE)).transpose(1, 2).flatten(2)
        assert not tiles[~mask.to_dense()[0, 0].bool()].any()
        for row, (count, columns) in enumerate(
            zip(mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0], strict=True)
        ):
            assert tiles[row, columns[:count]].all()
        ahead += tiles.any(2).triu(1).sum()
    assert ahead
