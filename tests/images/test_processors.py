"""Compares each family's sizes, pixels and tokens with transformers' Pillow processors."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.support import real, tiny
from tests.support.running import train
from tests.support.sequences import prepared
from tests.support.vision_models import VISION_FAMILIES, hf_inputs, hf_processor, image_chat, picture
from torchtune_neuron import UserError
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.images import BadImage, ImageSource, load_image_processor
from torchtune_neuron.tokenizers import ChatFormat, load_tokenizer
from torchtune_neuron.tokenizers.image_parts import IMAGE_MARK

SIZES = [(37, 26), (8, 8), (16, 16), (20, 61), (150, 9), (9, 300), (129, 127)]
CAPS = {"idefics3": 19, "qwen3_vl": 12, "mistral3": 10}
REAL = {  # the processor's class, its settings, and those for its text
    "SmolVLM": ("Idefics3", {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}, {}),
    "Qwen3-VL": ("Qwen2VL", {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}, {}),
    "Qwen2.5-VL": ("Qwen2VL", {"min_pixels": 3136, "max_pixels": 12845056}, {}),
    "Gemma 4": ("Gemma4", {}, {}),
    "Mistral 3": ("Pixtral", {"size": {"longest_edge": 1540}}, {"patch_size": 14, "spatial_merge_size": 2}),
}


def as_theirs(family, tiles):
    """Lays out one image's tiles as transformers does. The tiny models' patches are 4 x 4."""
    if family.startswith("qwen"):
        (tile,) = tiles
        cells = tile.reshape(3, tile.shape[1] // 8, 2, 4, tile.shape[2] // 8, 2, 4).permute(1, 4, 2, 5, 0, 3, 6)
        return cells.reshape(-1, 3, 1, 16).expand(-1, -1, 2, -1)
    if family.startswith("gemma4"):
        (tile,), side = tiles, 12 if "unified" in family else 4
        return tile.reshape(3, tile.shape[1] // side, side, tile.shape[2] // side, side).permute(1, 3, 2, 4, 0)
    return torch.stack(tiles)


def assert_same_as_transformers(family, samples, processor, pictures):
    for sample, own in zip(samples, pictures, strict=True):
        (sequence,), theirs = sample.sequences, hf_inputs(processor, image_chat("cat", "dog"), [own])
        (placed,) = sequence.images
        assert sequence.tokens.tolist() == theirs["input_ids"][0].tolist()
        assert len(placed.at) == placed.image.tokens and len(set(sequence.tokens[placed.at])) == 1
        tiles = placed.image.pixels()
        assert [tile.shape[1:] for tile in tiles] == list(placed.image.tile_sizes)
        ours, expected = as_theirs(family, tiles).flatten(), theirs["pixel_values"].flatten()
        torch.testing.assert_close(ours, expected[: len(ours)], rtol=0, atol=0)
        assert not expected[len(ours) :].any()  # Gemma 4 pads


def rows_of(folder, pictures):
    for number, own in enumerate(pictures):
        own.save(folder / f"{number}.png")
    rows = [{"messages": image_chat("cat", "dog"), "image": f"{number}.png"} for number in range(len(pictures))]
    return tiny.write_rows(folder / "rows.jsonl", rows)


def samples_of(**settings):
    dataset = prepared(**settings).data.train
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_tokens_and_pixels_equal_those_of_transformers(vision_of, tmp_path, family):
    pictures = [picture(seed, *size) for seed, size in enumerate(SIZES)]
    samples = samples_of(model=vision_of(family), dataset=rows_of(tmp_path, pictures))
    assert_same_as_transformers(family, samples, hf_processor(vision_of(family)), pictures)


@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("idefics3", "smolvlm"),
        ("qwen2_5_vl", "qwen2_5_vl"),
        ("qwen3_vl", "qwen3_vl"),
        ("qwen3_5", "qwen3_5_nothink"),
        ("gemma3", "gemma3"),
        ("gemma4", "gemma4"),
        ("mistral3", "mistral_medium_3_5"),
    ],
)
def test_with_a_stock_template_each_answer_follows_the_prompt_of_transformers(vision_of, tmp_path, family, template):
    model = shutil.copytree(vision_of(family), tmp_path / "model")
    shutil.copy(real.packaged("trl", f"chat_templates/{template}.jinja"), model / "chat_template.jinja")
    # We pass text as a string. Gemma 4's template adds a space to a system prompt that is a list of parts.
    system = "hen" if family == "gemma4" else [{"type": "text", "text": "hen"}]
    messages = [{"role": "system", "content": system}, *image_chat("cat", "dog", images=2)]
    messages += image_chat("cow", "pig")
    messages[3]["content"].reverse()
    pictures = [picture(seed, *size) for seed, size in enumerate(SIZES[:3])]
    rows_of(tmp_path, pictures)
    rows = tiny.write_rows(tmp_path / "chat.jsonl", [{"messages": messages, "images": ["0.png", "1.png", "2.png"]}])
    (sample,), processor = samples_of(model=model, dataset=rows), hf_processor(model)
    for exchange, end, count in zip(sample.exchanges(), (2, 4), (2, 3), strict=True):
        theirs = hf_inputs(processor, messages[:end], pictures[:count], add_generation_prompt=True)
        assert exchange.prompt.tolist() == theirs["input_ids"][0].tolist()
        assert [placed.image.source.width for placed in exchange.images] == [own.width for own in pictures[:count]]


@pytest.mark.parametrize("family", CAPS)
def test_transformers_obeys_the_saved_cap(vision_of, tmp_path, family):
    pictures = [picture(seed, *size) for seed, size in enumerate([(129, 127), (90, 40), (3, 5)])]
    settings = {"model": vision_of(family), "dataset": rows_of(tmp_path, pictures)}
    job = prepared(**settings, vision__max_tokens=CAPS[family])
    (saved := tmp_path / "saved").mkdir()
    shutil.copy(vision_of(family) / "config.json", saved)
    job.chat_format.save(saved, keeps_class=True)
    samples = [job.data.train[index] for index in range(3)]
    assert_same_as_transformers(family, samples, hf_processor(saved), pictures)
    capped, whole = (
        [s.sequences[0].images[0].image.tokens for s in each] for each in (samples, samples_of(**settings))
    )
    assert max(capped) <= CAPS[family] < max(whole)


def test_the_cap_travels_with_an_adapter_and_into_the_next_stage(vision_of, tmp_path):
    rows, source = rows_of(tmp_path, [picture(0), picture(1)]), ImageSource.from_pillow(picture(0))
    settings = {"model": vision_of(), "dataset": rows}
    train(tmp_path / "run", **settings, lora=True, vision__max_tokens=4, max_steps=2, save_every_n_steps=1)
    folders = [tmp_path / "run" / name for name in ("final", "adapter")] + sorted((tmp_path / "run").glob("step_*"))
    assert len(folders) > 2
    for folder in folders:
        assert SavedModel(str(folder)).chat_format.image_processor.prepare(source).tokens == 4
    assert hf_inputs(hf_processor(folders[0]), image_chat("cat"), [picture(0)])["pixel_values"].shape[1] == 1
    for start, tokens in (({}, 20), ({"lora__init_from": folders[1]}, 4), ({"model": folders[0]}, 4)):
        assert samples_of(**settings | start)[0].sequences[0].images[0].image.tokens == tokens


def real_processor(folder, name):
    kind, pixels, text = REAL[name]
    nested = pixels | {"image_processor_type": f"{kind}ImageProcessorFast"}
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 64, "image_processor": nested} | text))
    return load_image_processor(folder)


def their_size(name, folder, height, width):
    import transformers
    from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4
    from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3
    from transformers.models.pixtral import image_processing_pil_pixtral as pixtral
    from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

    own = getattr(transformers, f"{REAL[name][0]}ImageProcessorPil")(**folder)
    blank = np.broadcast_to(np.uint8(0), (3, height, width))
    if name == "SmolVLM":
        own.resize = lambda image, size, resample: (size.height, size.width)
        scaled = idefics3.get_resize_output_image_size(blank, own.size["longest_edge"])
        return own.resize_for_vision_encoder(np.broadcast_to(np.uint8(0), scaled), 512)
    if name == "Gemma 4":
        return gemma4.get_aspect_ratio_preserving_size(height, width, 16, own.max_soft_tokens * 9, 3)
    if name == "Mistral 3":
        return pixtral.get_resize_output_image_size(blank, own.size["longest_edge"], 28, "channels_first")
    return qwen.smart_resize(height, width, own.patch_size * 2, own.size["shortest_edge"], own.size["longest_edge"])


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("cap", [None, 200, 330])
def test_sizes_under_real_settings_equal_those_of_transformers(tmp_path, name, cap):
    processor = real_processor(tmp_path, name).with_max_tokens(cap)
    draw = np.random.default_rng(0)
    for height, width in np.exp(draw.uniform(np.log(45), np.log(8000), (300, 2))).astype(int).tolist():
        image = processor.prepare(ImageSource("", width, height, "a", b""))
        assert image.layout.resizes[-1] == their_size(name, dict(processor.settings.image), height, width)
        assert image.tokens <= (cap or 16384)


def test_a_cap_that_cannot_be_kept_is_refused(vision_of, tmp_path):
    rows = rows_of(tmp_path, [picture(0, 400, 4)])
    with pytest.raises(UserError, match=r"vision\.max_tokens is 3, but this model needs at least 4"):
        prepared(model=vision_of(), dataset=rows, vision__max_tokens=3)
    with pytest.raises(UserError, match=r"line 1: .*0\.png is 400 x 4, and so narrow .* raise vision\.max_tokens"):
        prepared(model=vision_of("qwen3_vl"), dataset=rows, vision__max_tokens=8)
    with pytest.raises(BadImage, match="over 200 times as long"):
        load_image_processor(vision_of("qwen3_vl")).prepare(ImageSource.from_pillow(picture(0, 402, 2)))


def test_faulty_settings_stop_images_but_not_text(vision_of, tmp_path, chats):
    model = shutil.copytree(vision_of(), tmp_path / "model")
    settings = json.loads((file := model / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"size": {"longest_edge": "big"}}))
    assert samples_of(model=model, dataset=chats)
    with pytest.raises(UserError, match="longest_edge must be a whole number"):
        prepared(model=model, dataset=rows_of(tmp_path, [picture(0)]))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}{{ m.content }}|{% endfor %}", "<|vision_start|>{}<|vision_end|>cat|dog|"),
        (  # it drops content that is a plain string, as SmolVLM's first template did
            "{% for m in messages %}{% for p in m.content %}{{ '<|image_pad|>' if p.type == 'image' else p.text }}"
            "{% endfor %}|{% endfor %}",
            "{}cat|dog|",
        ),
    ],
)
def test_each_template_gets_content_in_the_form_that_it_reads(vision_of, tmp_path, template, expected):
    (file := tmp_path / "template.jinja").write_text(template)
    chat_format = ChatFormat(load_tokenizer(vision_of("qwen3_vl")), str(file))
    question = {"role": "user", "content": f"{IMAGE_MARK}cat", "images": [ImageSource.from_pillow(picture(0, 16, 16))]}
    text = chat_format.render([question, {"role": "assistant", "content": "dog"}])
    assert text == expected.format("<|image_pad|>" * 4)
