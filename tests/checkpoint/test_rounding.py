"""Stochastic rounding of weights."""

import pytest
import torch

from torchtune_neuron.checkpoint.rounding import in_gaps, nearest_is_biased, round_stochastically

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_values_that_the_dtype_represents_exactly_are_unchanged(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.float().abs() < 1e30].repeat(8, 1)
    assert round_stochastically(values.float(), dtype, 0, "a").view(torch.int16).equal(values.view(torch.int16))


def test_nan_and_infinity_do_not_become_finite(dtype):
    nans = torch.tensor([2**31 - 1, -1], dtype=torch.int32).view(torch.float32)
    assert not round_stochastically(torch.cat([nans, torch.tensor([torch.inf])]), dtype, 0, "a").isfinite().any()


@pytest.mark.parametrize("start", [1.0, -0.75, 2.0**-20])
def test_a_small_update_is_kept_in_each_row_and_column(dtype, start):
    gap = start / in_gaps(torch.tensor(start), dtype).item()
    moved = (round_stochastically(torch.full((600, 600), start + gap / 8), dtype, 0, "a").float() - start) / gap
    assert moved.unique().tolist() == [0, 1]
    assert moved.mean().item() == pytest.approx(1 / 8, rel=0.02)
    independent = (1 / 8 * 7 / 8 / 600) ** 0.5
    assert [moved.mean(dim).std().item() for dim in (0, 1)] == pytest.approx([independent] * 2, rel=0.15)


@pytest.mark.parametrize("shape", [(700,), (900, 400), (40, 6, 4)], ids=str)
def test_a_region_is_rounded_as_it_is_within_the_whole_tensor(dtype, shape):
    values = drawn(*shape)
    whole = round_stochastically(values, dtype, 3, "a")
    for dims in range(1, len(shape) + 1):
        region = tuple(slice(size // 3, size - 1) for size in shape[:dims])
        assert round_stochastically(values[region], dtype, 3, "a", region).equal(whole[region])
    assert not round_stochastically(values, dtype, 4, "a").equal(whole)
    assert not round_stochastically(values, dtype, 3, "b").equal(whole)


def test_weights_that_started_in_the_dtype_are_detected(dtype):
    values, update = drawn(100_000), drawn(100_000, seed=1)
    assert not nearest_is_biased(in_gaps(values, dtype))
    assert nearest_is_biased(in_gaps(values.to(dtype) + update * 1e-4, dtype))
    assert not nearest_is_biased(in_gaps(values.to(dtype) + update * 1e-1, dtype))
