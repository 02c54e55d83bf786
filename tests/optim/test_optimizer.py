import pytest
import torch

from tests.support.running import assert_same_run, column, tensors, train
from torchtune_neuron import UserError
from torchtune_neuron.backends import CPU
from torchtune_neuron.config.schema import OptimizerSection
from torchtune_neuron.optim import rounding
from torchtune_neuron.optim.adamw import AdamW
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.parallel.placement import Placement


def movement(dtype, start, *, is_static=False, steps=200, **section):
    """Returns how far each of 20,000 weights moves, under gradients with a constant part and a noisy part."""
    backend, generator = CPU(), torch.Generator().manual_seed(0)
    backend.start(with_process_group=False)
    backend.is_static = is_static
    weight = torch.nn.Parameter(torch.full((100, 200), start).to(dtype))
    before = weight.detach().double()
    optimizer = AdamW(
        {"w": weight},
        {},
        OptimizerSection(lr=1e-6 if steps == 200 else 1e-3, **section),
        Placement(backend, MeshShape()),
        0,
        False,
    )
    for step in range(1, steps + 1):
        weight.grad = (1e-3 + 1e-3 * torch.randn(100, 200, generator=generator)).to(dtype)
        optimizer.begin(step, 1.0, None)
        optimizer.update(["w"])
    return before - weight.detach().double()


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("start", [0.02, 1.0])
def test_bf16_loses_no_small_update(start, is_static):
    """At 1.0, an update is 1/4,000 of bf16's spacing, so the mean over 20,000 weights still has 4% of noise."""
    expected = movement(torch.float32, 0.0).mean().item()
    found = movement(torch.bfloat16, start, is_static=is_static).mean().item()
    assert found == pytest.approx(expected, rel=0.1 if start == 1 else 0.02)


def test_8_bit_state_moves_weights_as_far_as_fp32_state():
    found, expected = (movement(torch.float32, 0.0, steps=300, state_bits=bits) for bits in (8, None))
    assert found.mean().item() == pytest.approx(expected.mean().item(), rel=0.03)
    assert (found / expected).std() < 0.1


@pytest.mark.parametrize("noise_is_float", [False, True])
def test_rounding_goes_to_a_neighbour_with_the_right_odds(noise_is_float):
    values = torch.tensor([1.001, -3.1415, 1e-12, 0.0, 255.9, 0.5])[:, None].expand(-1, rounding.NOISE_LEVELS)
    noise = torch.arange(rounding.NOISE_LEVELS, dtype=torch.int32)
    rounded = rounding.to_bf16(values.clone(), noise / rounding.NOISE_LEVELS if noise_is_float else noise)
    assert torch.equal(rounded.bfloat16().float(), rounded)
    assert ((rounded - values).abs() <= values.abs() / 128).all()
    torch.testing.assert_close(rounded.double().mean(1), values[:, 0].double(), rtol=1e-6, atol=0)


def test_noise_in_16_bits_rounds_exactly_as_it_does_in_32():
    noise = torch.arange(rounding.NOISE_LEVELS, dtype=torch.int32)
    packed, values = rounding.packed_noise(noise), torch.randn(len(noise), generator=torch.Generator().manual_seed(0))
    assert packed.itemsize == 2
    assert torch.equal(*(rounding.to_bf16(values.clone(), each) for each in (noise, packed)))
    assert torch.equal(*(torch.cat(rounding.to_8_bits(values, values.square() + 1, each)) for each in (noise, packed)))


def test_8_bit_state_trains_like_fp32_state(model_of, chats, tmp_path):
    job = {"model": model_of(), "dataset": chats, "epochs": 8}
    narrow, wide = train(tmp_path / "a", **job, optimizer__state_bits=8), train(tmp_path / "b", **job)
    assert column(narrow) == pytest.approx(column(wide), rel=0.03)
    assert column(wide)[-1] < 0.6 * column(wide)[0]


@pytest.mark.parametrize("family", ["gemma", "mistral"])
def test_stepping_inside_backward_gives_the_same_run(model_of, chats, tmp_path, family):
    job = {"model": model_of(family), "dataset": chats, "clip_grad_norm": None, "activation_checkpointing": True}
    train(tmp_path / "inside", **job, optimizer__in_backward=True)
    train(tmp_path / "after", **job)
    assert_same_run(tmp_path / "inside", tmp_path / "after", 1e-5)


def test_stepping_inside_backward_is_refused_with_clipping_or_several_passes(model_of, chats, tmp_path):
    job = {"model": model_of(), "dataset": chats, "optimizer.in_backward": True}
    with pytest.raises(UserError, match="clip_grad_norm=null"):
        train(tmp_path, **job)
    with pytest.raises(UserError, match="needs each step to fit in one pass"):
        train(tmp_path, **job, clip_grad_norm=None, tokens_per_pass=100)


def test_a_default_run_in_bf16_moves_every_kind_of_weight_as_fp32_does(model_of, chats, tmp_path):
    """If updates were rounded to nearest, no norm weight would move at all."""
    model = model_of(dtype=torch.bfloat16, hidden_size=256, num_hidden_layers=1)
    job = {"model": model, "dataset": chats, "optimizer": {"lr": 1e-4}, "lr_scheduler": "constant", "max_steps": 24}
    for dtype in ("fp32", "bf16"):
        train(tmp_path / dtype, **job, dtype=dtype, save_every_n_steps=24, save_only_model=True)
    start, exact, rounded = map(tensors, (model, tmp_path / "fp32/step_24", tmp_path / "bf16/step_24"))
    for kind, tolerance in (("norm", 0.25), ("proj", 0.03)):
        expected, found = (
            torch.cat([(weights[name].float() - start[name].float()).flatten() for name in start if kind in name])
            for weights in (exact, rounded)
        )
        assert (found @ expected / expected.square().sum()).item() == pytest.approx(1, abs=tolerance)
