"""A sequence gives the same result as it does alone, however it is packed and on every attention kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.running import our_model
from tests.support.sequences import gradients, random_samples, summed_loss
from torchtune_neuron.data import Sample, TokenSequence, build_forest
from torchtune_neuron.forest.forest import Shape, stack_forests
from torchtune_neuron.forest.passes import cut_into_passes, slots_needed, trained_tokens
from torchtune_neuron.forest.slots import visible
from torchtune_neuron.modules.attention import blocks, flex
from torchtune_neuron.modules.attention.dense import CausalAttention, DenseAttention
from torchtune_neuron.training import token_loss


def enlarged(shape):
    return Shape(*(size + extra for size, extra in zip(shape, (0, 5, 3, 1, 2), strict=True)))


def on_path(path, samples):
    forest = build_forest(samples, share=path != "causal", pad=enlarged)
    if path == "causal":
        return replace(forest, attention=CausalAttention(forest.positions))
    kind = {"dense": DenseAttention, "blocks": blocks.BlockAttention}[path]
    return replace(forest, attention=kind(forest.positions, forest.subtree_end))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name, value in {"_FEWEST_QUERIES": 6, "MOST_QUERIES": 13, "MOST_KEYS_KEPT": 20, "_KEY_MULTIPLE": 4}.items():
        monkeypatch.setattr(blocks, name, value)


@pytest.mark.parametrize("path", ["dense", "blocks", "causal"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_loss_and_gradients_do_not_depend_on_packing_or_cuts(model_of, family, path):
    model = our_model(model_of(family))
    model.logits_per_chunk = 331 * 7
    for seed in range(6):
        samples = random_samples(seed)
        expected_loss = summed_loss(model, samples)
        expected = gradients(model, expected_loss)
        passes = cut_into_passes(samples, [1, 60, 10_000][seed % 3], ranks=1 + seed // 2, share=path != "causal")
        loss = sum(token_loss(model, on_path(path, each)) for each in passes)
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
        torch.testing.assert_close(gradients(model, loss), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama3", "gemma2"])
def test_every_way_to_read_the_head_has_the_same_gradient(model_of, family):
    model, samples = our_model(model_of(family)), random_samples(3)
    model.logits_per_chunk = 331 * 9
    expected = gradients(model, summed_loss(model, samples))
    shape = Shape(1, 150, 150, 4, 4)
    forest = stack_forests([build_forest(part, pad=lambda _: shape) for part in (samples[:4], samples[4:])])

    def per_target(chunk):
        return torch.nn.functional.cross_entropy(chunk.logits, chunk.tokens, reduction="none")

    by_answer = forest.sum_by_answer(model(forest))
    assert -by_answer[5, 0].item() == pytest.approx(summed_loss(model, samples[5:6]).item(), rel=1e-5)
    for loss in (-by_answer.sum(), model(forest, lambda logits: logits.sum(per_target))):
        torch.testing.assert_close(gradients(model, loss), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("path", ["dense", "blocks", "causal"])
def test_editing_one_sample_leaves_the_others_as_they_were(model_of, path):
    model, samples = our_model(model_of()), random_samples(5)
    edited = [*samples[:-1], Sample([TokenSequence(np.arange(7, 30), np.ones(23))])]
    before, after = (forest.sum_by_answer(model(forest)) for forest in (on_path(path, samples), on_path(path, edited)))
    torch.testing.assert_close(before[:6], after[:6])
    assert not torch.allclose(before[6], after[6])


@pytest.mark.parametrize("path", ["dense", "blocks", "causal"])
def test_an_empty_pass_adds_zero_to_every_gradient(model_of, path):
    model = our_model(model_of("gemma2"))
    found = gradients(model, token_loss(model, on_path(path, [])))
    assert found.keys() == dict(model.named_parameters()).keys()
    assert not any(gradient.any() for gradient in found.values())


def test_a_forest_has_one_slot_for_each_distinct_prefix():
    for seed in range(40):
        samples = random_samples(seed, vocabulary=3)
        inputs = [sample.sequences[0].inputs.tolist() for sample in samples]
        prefixes = {tuple(each[:end]) for each in inputs for end in range(1, len(each) + 1)}
        forest = build_forest(samples)
        slots = torch.arange(forest.tokens.shape[1])
        seen = visible(slots[:, None], slots, forest.subtree_end[0])
        assert sorted(tuple(forest.tokens[0, row].tolist()) for row in seen) == sorted(prefixes)
        assert slots_needed(samples) == len(prefixes)
        assert forest.positions[0].tolist() == (seen.sum(1) - 1).tolist()


def test_passes_contain_each_sample_once_within_their_limits():
    for seed in range(60):
        samples, ranks, share = random_samples(seed, count=1 + seed % 19), 1 + seed % 4, bool(seed % 3)
        room = Shape(2, 80, 45, 45, 45) if seed % 2 and share else None
        passes = cut_into_passes(samples, 80, ranks, share=share, room=room)
        assert sorted(sample.index for each in passes for sample in each) == list(range(len(samples)))
        assert len(passes) % ranks == 0
        assert max(slots_needed(each, share=share) for each in passes) <= 80
        assert room is None or max(map(trained_tokens, passes)) <= room.targets


def test_a_static_shape_is_filled_out_of_order_where_that_saves_a_pass():
    lengths = [50, 50, 50, 25, 25, 25]  # in sorted order they need 4 passes
    sequences = [np.array([1] * 5 + [2 + index] * (length + 1)) for index, length in enumerate(lengths)]
    samples = [Sample([TokenSequence(each, np.arange(len(each)) > 0)]) for each in sequences]
    assert len(cut_into_passes(samples, 80)) == 4
    assert list(map(slots_needed, cut_into_passes(samples, 80, room=Shape(1, 80, 99, 99, 99)))) == [80, 80, 80]


def whole_tiles(shape):
    return shape._replace(slots=-(-shape.slots // flex.TILE) * flex.TILE)


@pytest.mark.parametrize("window", [None, 8, 300])
def test_flex_tiles_cover_the_dense_mask_and_full_ones_hide_nothing(window):
    skipped = full = 0
    for seed in range(8):
        forest = build_forest(random_samples(seed, longest=700), pad=whole_tiles)
        positions, ends = forest.positions[0], forest.subtree_end[0]
        slots = torch.arange(len(ends))
        seen = visible(slots[:, None], slots, ends) & (positions[:, None] - positions < (window or 10**6))
        mask = flex.block_mask(forest.positions, forest.subtree_end, window)
        assert torch.equal(mask.mask_mod(0, 0, slots[:, None], slots), seen)
        tiles = seen.unflatten(0, (-1, flex.TILE)).unflatten(2, (-1, flex.TILE)).transpose(1, 2).flatten(2)
        computed = mask.to_dense()[0, 0].bool()
        assert not tiles[~computed].any()
        skipped += (~computed).tril().sum()
        for row, (count, columns) in enumerate(
            zip(mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0], strict=True)
        ):
            assert tiles[row, columns[:count]].all()
            full += count
    assert skipped
    assert full or window == 8


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_equals_the_dense_mask_in_the_forward_pass(model_of, monkeypatch):
    """FlexAttention has no backward on a CPU. tests/backends/test_cuda_attention.py covers the backward pass."""
    monkeypatch.setattr(flex, "_compiled", lambda: flex._attend)
    model, forest = our_model(model_of("gemma2")), build_forest(random_samples(2, longest=90), pad=whole_tiles)
    attention = flex.FlexAttention(forest.positions, forest.subtree_end, model.architecture.windows)
    with torch.no_grad():
        torch.testing.assert_close(model(replace(forest, attention=attention)), model(forest))


def test_bf16_attention_stays_accurate_with_a_large_key_bias(model_of):
    """Qwen 2 has such a bias. Scores in the hundreds would lose whole units to rounding."""
    layer = our_model(model_of()).layers[0].attention
    forest = build_forest(random_samples(0))
    q, k, v = torch.randn(3, 1, 2, forest.tokens.shape[1], 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    k = k + 100
    found = blocks.BlockAttention(forest.positions, forest.subtree_end)(q, k, v, layer)
    expected = DenseAttention(forest.positions, forest.subtree_end)(q.float(), k.float(), v.float(), layer)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_trainable_tensor_inside_a_per_target_function_gets_its_gradient(model_of, is_frozen):
    model, samples = our_model(model_of("gemma2")).requires_grad_(not is_frozen), random_samples(3)
    model.logits_per_chunk, model.log_scale = 331 * 9, torch.nn.Parameter(torch.tensor([0.3]))
    expected = gradients(model, summed_loss(lambda ids: model(ids) * model.log_scale.exp(), samples))
    scale = model.log_scale.exp()

    def per_target(chunk):
        return torch.nn.functional.cross_entropy(chunk.logits * scale, chunk.tokens, reduction="none")

    found = gradients(model, model(build_forest(samples), lambda logits: logits.sum(per_target)))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-3)
