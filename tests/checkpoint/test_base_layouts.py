"""An export has its base's tensor names, shapes and dtypes. Quantized bases are read as their libraries read them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.peft_checks import IDS, assert_all_agree
from tests.support.running import assert_same_run, our_model, tensors, their_model, train
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.reading import StoredTensors


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, weights, **changes):
    save_file({name: each.clone().contiguous() for name, each in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def described(folder):
    return {name: (each.shape, each.dtype) for name, each in tensors(folder).items()}


@pytest.mark.parametrize("family", tiny.WRAPPERS)
def test_a_multimodal_base_keeps_its_class_and_its_other_parts(model_of, chats, tmp_path, family):
    base = shutil.copytree(model_of(family, wrapped=True), tmp_path / "base")
    (base / "preprocessor_config.json").write_text("{}")
    torch.testing.assert_close(our_model(base)(IDS), their_model(base)(IDS).logits, atol=2e-5, rtol=1e-4)
    settings = {"model": base, "dataset": chats, "dataset_val": 0.2, "max_steps": 3}
    train(tmp_path / "full", **settings)
    train(tmp_path / "lora", **settings, lora=True)
    assert_all_agree(their_model(base), tmp_path / "lora", settings | {"lora": True})
    assert config_of(base)["architectures"][0] in (tmp_path / "lora/adapter/README.md").read_text()
    for final in (tmp_path / "full/final", tmp_path / "lora/final"):
        assert described(final) == described(base)
        assert config_of(final) == config_of(base) | {"torch_dtype": "float32"}
        assert (final / "preprocessor_config.json").is_file()
        before = tensors(base)
        changed = {name for name, each in tensors(final).items() if not each.equal(before[name])}
        assert changed
        assert all("language_model" in name or "lm_head" in name for name in changed)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "mixtral", "granitemoe", "gpt_oss"])
def test_names_dtypes_and_unused_tensors_are_kept_through_a_resume(model_of, chats, tmp_path, family, lora):
    base = shutil.copytree(model_of(family), tmp_path / "base")
    weights = {
        name: each if "norm" in name or "A_log" in name else each.bfloat16() for name, each in tensors(base).items()
    }
    unused = {"mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(3, 2), "mtp.step": torch.tensor(7)}
    unused |= {"model.layers.3.self_attn.k_proj.weight": torch.randn(16, 32)} if family == "gemma4" else {}
    rewrite(base, weights | unused, dtype="bfloat16")
    settings = {"model": base, "dataset": chats, "lora": lora}
    train(tmp_path / "run", **settings, save_every_n_steps=2)
    assert described(tmp_path / "run/final") == described(base)
    assert all(tensors(tmp_path / "run/final")[name].equal(each) for name, each in unused.items())
    train(tmp_path / "again", **settings, resume_from_checkpoint=tmp_path / "run/step_2")
    assert_same_run(tmp_path / "again", tmp_path / "run", 0)


def test_experts_read_the_same_whether_stored_stacked_or_one_by_one(model_of, chats, tmp_path):
    base = shutil.copytree(model_of("qwen3_5_moe"), tmp_path / "base")
    rewrite(base, their_model(base).state_dict())
    assert described(base).keys() != described(model_of("qwen3_5_moe")).keys()
    assert our_model(base)(IDS).equal(our_model(model_of("qwen3_5_moe"))(IDS))
    train(tmp_path / "run", model=base, dataset=chats, max_steps=1)
    assert described(tmp_path / "run/final") == described(base)


@pytest.mark.parametrize("has_head", [True, False])
def test_the_stored_tensors_decide_tying_when_a_multimodal_config_disagrees_with_itself(model_of, tmp_path, has_head):
    base = shutil.copytree(model_of("mistral", wrapped=True), tmp_path / "base")
    weights = {name: each for name, each in tensors(base).items() if has_head or "lm_head" not in name}
    rewrite(base, weights, tie_word_embeddings=True)
    torch.testing.assert_close(our_model(base)(IDS), their_model(base)(IDS).logits, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_a_multimodal_models_embedding_grows_for_added_tokens(model_of, chats, tmp_path, family):
    added = [f"<new{index}>" for index in range(40)]
    train(tmp_path, model=model_of(family, wrapped=True), dataset=chats, added_tokens=added, max_steps=1)
    ids = torch.arange(325, config_of(tmp_path / "final")["text_config"]["vocab_size"])[None]
    assert ids.max() > 331
    expected = their_model(tmp_path / "final")(ids).logits
    torch.testing.assert_close(our_model(tmp_path / "final")(ids), expected, atol=2e-5, rtol=1e-4)


def in_fp8(weights, block):
    stored, exact = dict(weights), dict(weights)
    for name, weight in weights.items():
        if "_proj" in name and weight.dim() > 1:
            grid = (
                (*weight.shape[:-2], *(-(-size // each) for size, each in zip(weight.shape[-2:], block, strict=True)))
                if block
                else ()
            )
            scales = 0.01 + 0.01 * torch.rand(grid)
            spread = (
                torch.kron(scales, torch.ones(*[1] * (weight.dim() - 2), *block))
                if block
                else scales.expand(weight.shape)
            )
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            stored[f"{name.removesuffix('.weight')}.activation_scale"] = torch.ones(())
            exact[name] = stored[name].float() * spread
    return stored, exact, {"quant_method": "fp8", "weight_block_size": block}


def in_mxfp4(weights):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, exact = dict(weights), dict(weights)
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, exact, {"quant_method": "mxfp4"}


def in_bitsandbytes(weights, **options):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    stored, exact = dict(weights), dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        stored[name], state = quantize_4bit(weights[name].float(), **options)
        stored |= {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
        exact[name] = dequantize_4bit(stored[name], state)
    return stored, exact, {"quant_method": "bitsandbytes", "load_in_4bit": True}


QUANTIZED = {
    "fp8 by tensor": ("ministral3", lambda weights: in_fp8(weights, None)),
    "fp8 by blocks": ("qwen3_moe", lambda weights: in_fp8(weights, [12, 20])),
    "fp8 stacks": ("gemma4_moe", lambda weights: in_fp8(weights, [12, 20])),
    "mxfp4": ("gpt_oss", in_mxfp4),
    "nf4, nested": ("llama", lambda weights: in_bitsandbytes(weights, quant_type="nf4", compress_statistics=True)),
    "fp4": ("mixtral", lambda weights: in_bitsandbytes(weights, quant_type="fp4", quant_storage=torch.bfloat16)),
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_base_is_dequantized_trained_and_exported_in_bf16(model_of, chats, tmp_path, kind):
    family, quantize = QUANTIZED[kind]
    base, plain = (shutil.copytree(model_of(family), tmp_path / name) for name in ("base", "plain"))
    torch.manual_seed(0)
    stored, exact, settings = quantize({name: each.bfloat16() for name, each in tensors(base).items()})
    rewrite(base, stored, quantization_config=settings)
    rewrite(plain, exact)
    ours, theirs = StoredTensors.find(base), StoredTensors.find(plain)
    assert ours.shapes == theirs.shapes
    for name, shape in theirs.shapes.items():
        for region in ((), (slice(shape[0] // 3, shape[0] - 1),), (slice(0, 0),)):
            torch.testing.assert_close(ours.read(name, region).float(), theirs.read(name, region).float())
    for lora in (False, {"quantize_base": True}):
        train(run := tmp_path / str(bool(lora)), model=base, dataset=chats, max_steps=1, lora=lora)
        assert described(run / "final") == {name: (each.shape, torch.bfloat16) for name, each in exact.items()}
        assert "quantization_config" not in config_of(run / "final")
        their_model(run / "final")


def test_a_quantized_weight_without_its_scales_is_refused(model_of, tmp_path):
    base = shutil.copytree(model_of(), tmp_path / "base")
    stored, _, settings = in_fp8(tensors(base), [12, 20])
    rewrite(base, stored, quantization_config=settings | {"weight_block_size": [16, 16]})
    with pytest.raises(UserError, match="blocks of 16 x 16 need"):
        our_model(base)
    rewrite(base, {name: each for name, each in stored.items() if "scale_inv" not in name})
    with pytest.raises(UserError, match=r"but not .*weight_scale_inv"):
        our_model(base)
