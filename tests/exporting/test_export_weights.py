"""A GGUF file keeps the update that was trained, and is written atomically."""

import resource
import shutil

import gguf
import pytest
import torch
from safetensors.torch import save_file

from tests.support.running import tensors, train
from tests.support.updates import share_kept
from torchtune_neuron import UserError, export
from torchtune_neuron.modules.formats import nf4

WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}


def exported(model, folder, quantize):
    stored = gguf.GGUFReader(export(model, folder / f"{model.name}-{quantize}.gguf", quantize=quantize)).tensors
    return {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in stored}


def with_weights(model, folder, weights):
    save_file(weights, shutil.copytree(model, folder) / "model.safetensors")
    return folder


def updated(weights, size):
    generator = torch.Generator().manual_seed(1)
    return {name: each + size * torch.randn(each.shape, generator=generator) for name, each in weights.items()}


def test_an_adapter_keeps_its_update(model_of, chats, tmp_path):
    base = model_of(dtype=torch.bfloat16, **WIDE)
    train(tmp_path / "run", model=base, dataset=chats, lora=True, max_steps=2, optimizer__lr=2e-5)
    adapter = tmp_path / "run/adapter"
    start, exact = (exported(each, tmp_path, "f32") for each in (base, adapter))
    for quantize in ("bf16", "f16"):
        assert share_kept(start, exact, exported(adapter, tmp_path, quantize)) == pytest.approx(1, abs=0.05)
    final = exported(tmp_path / "run/final", tmp_path, "bf16")
    torch.testing.assert_close(exported(adapter, tmp_path, "bf16"), final, rtol=0, atol=0)


@pytest.mark.parametrize("quantize", ["bf16", "f16"])
def test_an_fp32_model_that_started_in_bf16_keeps_its_update(model_of, tmp_path, quantize):
    base = model_of(dtype=torch.bfloat16, **WIDE)
    model = with_weights(base, tmp_path / "trained", updated(tensors(base), 1e-5))
    start, exact = (exported(each, tmp_path, "f32") for each in (base, model))
    assert share_kept(start, exact, exported(model, tmp_path, quantize)) == pytest.approx(1, abs=0.05)


def test_a_model_that_started_in_four_bits_keeps_its_update_in_q8_0(model_of, tmp_path):
    weights = tensors(model := model_of(**WIDE))
    matrices = {name: each for name, each in weights.items() if each.dim() == 2}
    matrices = {k: nf4.dequantize(nf4.codes_of(v, 64), nf4.scales_of(v, 64), v.dtype) for k, v in matrices.items()}
    base = with_weights(model, tmp_path / "base", weights | matrices)
    model = with_weights(model, tmp_path / "trained", weights | updated(matrices, 5e-5))
    start, exact = (exported(each, tmp_path, "f32") for each in (base, model))
    found = exported(model, tmp_path, "q8_0")
    assert share_kept(start, exact, found) == pytest.approx(1, abs=0.08)
    assert all((found[name] - each).abs().max() < each.abs().max() / 126 for name, each in exact.items())


def test_other_weights_get_llama_cpps_own_q8_0(model_of, tmp_path):
    model, kind = model_of(dtype=torch.bfloat16, **WIDE), gguf.GGMLQuantizationType.Q8_0
    exact, found = (exported(model, tmp_path, each) for each in ("f32", "q8_0"))
    for name in (name for name, each in exact.items() if each.dim() == 2):
        assert (found[name].numpy() == gguf.dequantize(gguf.quantize(exact[name].numpy(), kind), kind)).all(), name


@pytest.mark.parametrize("missing", [1, 100, 50_000])
def test_a_file_that_a_quota_cuts_short_replaces_nothing(model_of, tmp_path, missing):
    size = export(model_of(), file := tmp_path / "model.gguf", quantize="f32").stat().st_size
    before = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - missing, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write .*model\.gguf: File too large"):
            export(model_of(), file, quantize="f32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == before
