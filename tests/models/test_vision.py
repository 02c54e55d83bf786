"""Every family that takes images, against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.running import tensors, their_model
from tests.support.sequences import gradients
from tests.support.vision_models import (
    SMOLVLM,
    VISION_FAMILIES,
    hf_inputs,
    hf_processor,
    image_chat,
    picture,
    write_vision_model,
)
from torchtune_neuron import UserError
from torchtune_neuron.backends.cpu import CPU
from torchtune_neuron.checkpoint.building import build_model
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.checkpoint.weight_map import Shard, WeightMap
from torchtune_neuron.forest import PlacedImage, Sample, TokenSequence, build_forest
from torchtune_neuron.images.loading import load_image_processor
from torchtune_neuron.images.source import ImageSource
from torchtune_neuron.models.names import canonical_place, vision_name
from torchtune_neuron.modules.vision import vision
from torchtune_neuron.training import token_loss
from torchtune_neuron.utils.hub import ModelFiles

every_family = pytest.mark.parametrize("family", VISION_FAMILIES)
WIDE, TALL, OTHER = picture(0), picture(1, 20, 50), picture(2)
# Two questions share an image, which also follows another image. A third image has the same size, and one row has none.
ROWS = [
    (image_chat("red", "cat runs"), [WIDE]),
    (image_chat("green", "dog sleeps"), [WIDE]),
    (image_chat("red", "bird"), [OTHER]),
    (image_chat("blue", "fast", images=2), [TALL, WIDE]),
    (image_chat("slow", "today", images=0), []),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda family: root / family if (root / family).is_dir() else write_vision_model(root / family, family)


def source_of(folder):
    return ModelSource(ModelFiles.find(str(folder))).with_vision()


def our_model(folder):
    source = source_of(folder)
    model = build_model(source, torch.float32, None, frozen=False).to_empty(device="cpu")
    weight_map = WeightMap(model)
    for name, parameter in model.named_parameters():
        weight_map.load(name, Shard.whole(parameter), source.read)
    return model


def encoded(folder, rows):
    """Returns transformers' inputs for each row, and our samples of the same tokens. The last eight are trained on."""
    config, theirs = json.loads((folder / "config.json").read_text()), hf_processor(folder)
    ours, inputs, samples = load_image_processor(folder), [hf_inputs(theirs, *row) for row in rows], []
    for index, (given, (_, pictures)) in enumerate(zip(inputs, rows, strict=True)):
        ids = given["input_ids"][0].numpy()
        images = [ours.prepare(ImageSource.from_pillow(each)) for each in pictures]
        slots = np.flatnonzero(ids == config.get("image_token_id", config.get("image_token_index")))
        placed = map(PlacedImage, images, np.split(slots, np.cumsum([image.tokens for image in images])))
        weights = (np.arange(len(ids)) >= len(ids) - 8).astype(np.float32)
        samples.append(Sample([TokenSequence(ids, weights, images=tuple(placed))], index))
    return inputs, samples


def their_loss(model, inputs):
    pairs = ((model(**given).logits[0, -9:-1], given["input_ids"][0, -8:]) for given in inputs)
    return sum(torch.nn.functional.cross_entropy(*pair, reduction="sum") for pair in pairs)


def stored_gradients(model, loss):
    shards = {name: Shard.whole(gradient) for name, gradient in gradients(model, loss).items()}
    return {name: values for name, _, values in WeightMap(model).parts(shards)}


def assert_equals_transformers(folder, rows=ROWS):
    ours, theirs, (inputs, samples) = our_model(folder), their_model(folder), encoded(folder, rows)
    loss, expected_loss = token_loss(ours, build_forest(samples)), their_loss(theirs, inputs)
    torch.testing.assert_close(loss, expected_loss, atol=0, rtol=1e-5)
    found, expected = stored_gradients(ours, loss), gradients(theirs, expected_loss)
    expected = {vision_name(name) or canonical_place(name)[0]: each.flatten() for name, each in expected.items()}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name].flatten() - gradient).norm() <= 1e-3 * gradient.norm() + 1e-4, name


@every_family
def test_loss_and_gradients_equal_those_of_each_row_alone(folder_of, family):
    assert_equals_transformers(folder_of(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_vl", {"text": {"num_hidden_layers": 2}}),  # DeepStack reaches the last layer
        ("gemma4_moe", {"vision": {"num_key_value_heads": 1, "head_dim": 12}}),
        ("idefics3", {"text": {"model_type": "qwen2", "tie_word_embeddings": True}}),
    ],
)
def test_other_shapes_equal_transformers(tmp_path, family, changes):
    assert_equals_transformers(write_vision_model(tmp_path, family, **changes), ROWS[:1])


@pytest.mark.long
def test_the_real_smolvlm_equals_transformers(tmp_path):
    files = ModelFiles.find(SMOLVLM)
    files.fetch_weights()
    for file in files.folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    settings = json.loads((tmp_path / "preprocessor_config.json").read_text())
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | {"do_image_splitting": False}))
    inputs, samples = encoded(tmp_path, [(image_chat("What is this?", "It looks like coloured noise."), [WIDE])])
    with torch.no_grad():
        loss = token_loss(our_model(tmp_path), build_forest(samples))
        torch.testing.assert_close(loss, their_loss(their_model(tmp_path), inputs), atol=0, rtol=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen2_5_vl"])
def test_the_text_model_runs_without_its_tower(folder_of, family):
    from tests.support.running import our_model as text_model

    ours, ids = text_model(folder_of(family)), torch.arange(40)[None]
    assert ours.vision is None
    torch.testing.assert_close(ours(ids), their_model(folder_of(family))(ids).logits, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_a_frozen_tower_takes_few_tiles_at_once_and_gives_the_same(folder_of, family, monkeypatch):
    model, (_, samples) = our_model(folder_of(family)), encoded(folder_of(family), ROWS)
    images = build_forest(samples).media.images
    together = model.vision.encode(images, torch.float32)
    monkeypatch.setattr(vision, "PATCHES_AT_ONCE", 40)
    model.vision.tower.requires_grad_(False)
    apart = model.vision.encode(images, torch.float32)
    assert apart.shape == (sum(image.tokens for image in images), model.architecture.vision.output_width)
    torch.testing.assert_close(apart, together)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma4", "mistral3"])
def test_the_cpus_kernels_give_the_same_loss_and_gradients(folder_of, family, trains):
    plain, tuned, backend = our_model(folder_of(family)), our_model(folder_of(family)), CPU()
    backend.tune(tuned, backend.tuned_classes(is_compiled=False))
    forest, results = build_forest(encoded(folder_of(family), ROWS[3:])[1]), []
    for model in (plain, tuned):
        if not trains:
            model.vision.tower.requires_grad_(False)
        loss = token_loss(model, forest)
        results.append((loss, gradients(model.vision, loss)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=["mixed", "bf16"])
@every_family
def test_features_in_bf16_are_near_those_in_fp32(folder_of, family, weights):
    model = our_model(folder_of(family)).vision
    images = [load_image_processor(folder_of(family)).prepare(ImageSource.from_pillow(WIDE))]
    exact, found = model.features(images, torch.float32), model.to(weights).features(images, torch.bfloat16)
    assert found.dtype == torch.bfloat16
    assert (found - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma4"])
def test_a_pass_without_images_gives_the_trained_vision_weights_zero_gradients(folder_of, family):
    model, (_, samples) = our_model(folder_of(family)), encoded(folder_of(family), ROWS[-1:])
    token_loss(model, build_forest(samples)).backward()
    trained = [parameter for parameter in model.vision.parameters() if parameter.requires_grad]
    assert trained
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in trained)


def respelled(folder, copy, rename):
    shutil.copytree(folder, copy)
    save_file({rename(name): each for name, each in tensors(folder).items()}, copy / "model.safetensors")
    return copy


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "gemma4_unified", "mistral3"])
def test_weights_load_under_the_names_that_transformers_holds_them_by(folder_of, tmp_path, family):
    folder, other = folder_of(family), shutil.copytree(folder_of(family), tmp_path / "other")
    held = their_model(folder).state_dict()
    held = {name: each.clone() for name, each in held.items() if family != "gemma3" or name != "lm_head.weight"}
    assert held.keys() != tensors(folder).keys()
    save_file(held, other / "model.safetensors")
    torch.testing.assert_close(our_model(other).state_dict(), our_model(folder).state_dict(), atol=0, rtol=0)


def test_gemma_3_loads_as_it_was_published(folder_of, tmp_path):
    folder = folder_of("gemma3")
    other = respelled(folder, tmp_path / "other", lambda name: name.replace("_tower.", "_tower.vision_model."))
    torch.testing.assert_close(our_model(other).state_dict(), our_model(folder).state_dict(), atol=0, rtol=0)


def with_config(folder, copy, change):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(change(config)))
    return copy


def test_qwen2_5_vl_reads_and_exports_its_config_as_it_was_published(folder_of, tmp_path):
    def flattened(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}

    folder = with_config(folder_of("qwen2_5_vl"), tmp_path / "flat", flattened)
    assert_equals_transformers(folder, ROWS[:1])
    exported = source_of(folder).with_vocabulary(400).config_to_export(torch.float32)
    original = json.loads((folder / "config.json").read_text())
    original.pop("_name_or_path", None)
    assert exported == original | {"vocab_size": 400, "torch_dtype": "float32"}


@pytest.mark.parametrize(
    ("family", "outer", "tower", "message"),
    [
        ("idefics3", {}, {"hidden_act": "quick_gelu"}, "the activation 'quick_gelu' is not supported"),
        ("idefics3", {}, {"num_channels": 1}, "num_channels=1 is not supported"),
        ("idefics3", {"scale_factor": 3}, {}, "cannot be joined in squares of 3 x 3"),
        ("gemma3", {}, {"model_type": "clip_vision_model"}, "model_type='clip_vision_model' is not supported"),
        ("gemma3", {"mm_tokens_per_image": 9}, {}, "cannot be pooled into 9 tokens"),
        ("mistral3", {"vision_feature_layer": -2}, {}, "vision_feature_layer=-2 is not supported"),
        ("qwen3_vl", {}, {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn' is not supported"),
        ("qwen3_vl", {}, {"deepstack_visual_indexes": [7]}, "deepstack_visual_indexes must list blocks"),
        ("qwen3_vl", {}, {"depth": 2}, "contains the tensor model.visual.blocks.2"),
        ("gemma4", {}, {"standardize": True}, "lacks the tensor model.vision_tower.std_bias"),
        ("gemma4", {"vision_config": None}, {}, "has no supported vision tower"),
    ],
)
def test_a_tower_that_is_not_implemented_is_refused_only_for_images(folder_of, tmp_path, family, outer, tower, message):
    def changed(config):
        return config | {"vision_config": config["vision_config"] | tower} | outer

    text = ModelSource(ModelFiles.find(str(with_config(folder_of(family), tmp_path / "model", changed))))
    assert text.stored
    with pytest.raises(UserError, match=message):
        _ = text.with_vision().stored


@every_family
def test_the_spec_counts_the_parameters_and_flops(folder_of, family):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = our_model(folder_of(family)).vision
    for part, count in ((model.tower, model.spec.tower_parameters), (model.projector, model.spec.projector_parameters)):
        assert sum(each.numel() for each in part.parameters() if each.ndim == 2) == count
    image = load_image_processor(folder_of(family)).prepare(ImageSource.from_pillow(picture(0, 32, 32)))
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model.features([image], torch.float32)
    expected = model.spec.tower_flops(image.tile_sizes) + model.spec.projector_flops(image.tokens)
    assert counter.get_total_flops() == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "qwen2_5_vl", "gemma4", "gemma4_moe", "mistral3"])
def test_the_spec_counts_what_a_trained_tower_keeps_for_backward(folder_of, family):
    model, backend, kept = our_model(folder_of(family)).vision, CPU(), {}
    backend.tune(model, backend.tuned_classes(is_compiled=False))
    image = load_image_processor(folder_of(family)).prepare(ImageSource.from_pillow(picture(0, 48, 40)))

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.encode([image], torch.float32)
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    assert output.requires_grad
    measured = sum(size for address, size in kept.items() if address not in weights)
    assert model.spec.tower_kept_bytes(image.tile_sizes, 4) == pytest.approx(measured, rel=0.1)
