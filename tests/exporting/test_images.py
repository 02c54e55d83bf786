"""The `mmproj` file, against the real llama.cpp. The images have sizes that neither it nor transformers changes."""

import base64
import io
import json
import re
import shlex
import shutil
import urllib.error

import gguf
import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from tests.support import real, tiny
from tests.support.programs import llama_server, needs, ollama_server
from tests.support.running import train
from tests.support.vision_models import SMOLVLM, hf_inputs, hf_processor, image_chat, picture, write_vision_model
from torchtune_neuron import export
from torchtune_neuron.utils.hub import ModelFiles

_DELTA = {"linear_value_head_dim": 8}
_TABLE = {"num_position_embeddings": 36}  # a patch for each position, since llama.cpp stretches the table its own way
_EVEN = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
# For each family: the image's width and height, and changes to the text model and to the tower.
CASES = {
    "idefics3": ((32, 32), {"max_position_embeddings": 4096}, {}),
    "gemma3": ((32, 32), {"sliding_window": 64}, {}),
    "gemma4_moe": ((120, 84), _TWO_LAYERS, {"use_clipped_linears": True}),
    "mistral3": ((40, 24), {"max_position_embeddings": 2048}, {}),
    "qwen2_5_vl": ((128, 16), {}, {"window_size": 112}),
    "qwen3_vl": ((24, 24), {"rope_parameters": _EVEN}, _TABLE),
    "qwen3_5": ((24, 24), _DELTA, _TABLE),
    "qwen3_5_moe": ((24, 24), _DELTA, _TABLE),
}
TOLERANCE = 0.02


def model_for(family, folder):
    _, text, vision = CASES[family]
    write_vision_model(folder, family, text=text, vision=vision)
    if family.startswith("gemma4"):  # llama.cpp clamps in place, so layers with one input need the same limits for it
        weights = load_file(file := folder / "model.safetensors")
        limits = {name: 1.5 * value.sign() for name, value in weights.items() if ".input_m" in name}
        save_file(weights | limits, file, {"format": "pt"})
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["\n\n"])  # real vocabularies have it, and llama.cpp looks it up for SmolVLM
    backend.save(str(folder / "tokenizer.json"))
    return folder


def smooth(seed, width, height):
    """Returns an image that every filter shrinks alike."""
    start, across, down = np.random.default_rng(seed).uniform(-60, 60, (3, 3))
    rows, columns = np.mgrid[-0.5 : 0.5 : height * 1j, -0.5 : 0.5 : width * 1j][..., None]
    return PIL.Image.fromarray((128 + start + across * columns + down * rows).astype(np.uint8))


def png(image):
    image.save(stream := io.BytesIO(), "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def with_urls(messages, images):
    urls = iter({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png(each)}"}} for each in images)
    return [
        message | {"content": [next(urls) if part["type"] == "image" else part for part in message["content"]]}
        for message in messages
    ]


def served(folder, file, capsys):
    """Exports a model, and starts llama-server with the options that the export prints."""
    export(folder, file, quantize="f32")
    command = shlex.split(re.search("For images: (.*)", capsys.readouterr().err)[1])
    assert command[:3] == ["llama-server", "--model", str(file)]
    return llama_server(file, *command[3:], context=2048)


def next_token(post, messages, images):
    """Returns the prompt's length, and the log-probabilities of the likeliest next tokens."""
    options = {
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 10,
        "grammar": "root ::= [a-zA-Z ]+",
    }
    answer = post("v1/chat/completions", messages=with_urls(messages, images), **options)
    top = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return answer["usage"]["prompt_tokens"], {each["id"]: each["logprob"] for each in top}


def reference(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )
    processor = hf_processor(folder)

    def predict(messages, images):
        inputs = hf_inputs(processor, messages, images, add_generation_prompt=True)
        with torch.no_grad():
            return inputs["input_ids"].shape[1], model(**inputs).logits[0, -1].log_softmax(-1)

    return model, predict


def distance(theirs, expected):
    return max(abs(logprob - expected[token].item()) for token, logprob in theirs.items())


def require_same(post, predict, messages, images, tolerance=TOLERANCE):
    (count, theirs), (expected_count, expected) = next_token(post, messages, images), predict(messages, images)
    assert count == expected_count
    assert distance(theirs, expected) < tolerance
    upside_down = [image.rotate(180) for image in images]
    assert distance(theirs, predict(messages, upside_down)[1]) > 2 * distance(theirs, expected)


@needs("llama-server")
@pytest.mark.parametrize("family", CASES)
def test_llama_cpp_gives_the_probabilities_of_transformers(family, tmp_path, capsys):
    folder = model_for(family, tmp_path / "model")
    model, predict = reference(folder)
    if family.startswith("gemma4"):  # the pinned llama.cpp has these two in the wrong order, as the export warns
        embedder = model.model.embed_vision
        embedder.forward = lambda inputs_embeds: embedder.embedding_pre_projection_norm(
            embedder.embedding_projection(inputs_embeds)
        )
    images = [(smooth if family == "idefics3" else picture)(seed, *CASES[family][0]) for seed in (0, 1)]
    between = [{"type": "text", "text": "blue"}, {"type": "image"}, {"type": "text", "text": "dog"}]
    with served(folder, tmp_path / "model.gguf", capsys) as post:
        require_same(post, predict, image_chat("red"), images[:1])
        require_same(post, predict, [*image_chat("red", "cat"), {"role": "user", "content": between}], images)


@needs("llama-server")
@pytest.mark.parametrize(
    ("family", "template"),
    [("idefics3", "smolvlm"), ("gemma3", "gemma3"), ("mistral3", "mistral_medium_3_5"), ("qwen3_5", "qwen3_5_nothink")],
)
def test_real_templates_place_an_image_as_in_training(family, template, tmp_path, capsys):
    folder = model_for(family, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(real.template(template))
    predict, image = reference(folder)[1], smooth(0, *CASES[family][0])
    [question] = image_chat("red")
    with served(folder, tmp_path / "model.gguf", capsys) as post:
        for parts in (question["content"], question["content"][::-1]):
            require_same(post, predict, [question | {"content": parts}], [image])
        text_alone = image_chat("red", images=0)
        assert next_token(post, text_alone, [])[0] == predict(text_alone, [])[0]


def train_on_images(model, folder, **settings):
    picture(0, 24, 24).save(folder / "a.png")
    rows = [{"messages": image_chat(word, "cat"), "images": ["a.png"]} for word in tiny.WORDS[:2]]
    train(folder / "run", model=model, dataset=tiny.write_rows(folder / "rows.jsonl", rows), max_steps=3, **settings)
    return folder / "run"


@needs("llama-server")
def test_a_trained_tower_and_the_cap_on_tokens_reach_llama_cpp(tmp_path, capsys):
    base = model_for("qwen3_vl", tmp_path / "model")
    run = train_on_images(base, tmp_path, lora=True, vision={"train_tower": True, "max_tokens": 9})
    predict = reference(run / "final")[1]
    with served(run / "adapter", tmp_path / "model.gguf", capsys) as post:
        require_same(post, predict, image_chat("red"), [picture(1, 24, 24)])
        require_same(post, predict, image_chat("red"), [smooth(1, 100, 100)], tolerance=0.05)
    export(base, tmp_path / "base.gguf", quantize="f32")
    trained, untrained = (gguf.GGUFReader(tmp_path / f"mmproj-{name}.gguf").tensors for name in ("model", "base"))
    changed = {new.name for new, old in zip(trained, untrained, strict=True) if not np.array_equal(new.data, old.data)}
    assert changed >= {"v.blk.0.attn_qkv.weight", "mm.2.weight"}


@needs("llama-server")
def test_smolvlm_with_one_tile_differs_only_by_the_announced_newlines(tmp_path, capsys):
    run = train_on_images(model_for("idefics3", tmp_path / "model"), tmp_path, vision={"max_tokens": 4})
    export(run, tmp_path / "model.gguf", quantize="f32")
    assert "writes two newlines before an image of one tile" in capsys.readouterr().err
    predict, image = reference(run / "final")[1], picture(1, 16, 16)
    question, with_newlines = (
        [{"role": "user", "content": [{"type": "text", "text": text}, {"type": "image"}]}]
        for text in ("red", "red\n\n")
    )
    with llama_server(tmp_path / "model.gguf", "--mmproj", tmp_path / "mmproj-model.gguf") as post:
        require_same(post, lambda _, images: predict(with_newlines, images), question, [image])


@pytest.mark.parametrize(
    ("family", "reason"), [("gemma4_unified", "no projector for gemma4_unified"), ("qwen2_5_vl", "its own window_size")]
)
def test_a_tower_that_llama_cpp_cannot_run_is_left_out_with_the_reason(family, reason, tmp_path, capsys):
    export(write_vision_model(tmp_path / "model", family), tmp_path / "out/model.gguf")
    assert re.search(f"The export takes no images.*{reason}", capsys.readouterr().err)
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["Modelfile", "model.gguf"]


@needs("ollama")
def test_ollama_takes_images_for_smolvlm_and_refuses_them_for_others(tmp_path, capsys):
    folder = model_for("idefics3", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(real.template("smolvlm"))
    export(folder, tmp_path / "model.gguf", quantize="f32")
    export(model_for("qwen2_5_vl", tmp_path / "qwen"), tmp_path / "other/model.gguf", quantize="f32")
    assert capsys.readouterr().err.count("In Ollama this model takes only text") == 1
    images = [smooth(seed, 32, 32) for seed in (0, 1)]
    count, expected = reference(folder)[1]([*image_chat("red", "cat", images=2), *image_chat("blue", images=0)], images)
    messages = tiny.chat("red", "cat", "blue")
    messages[0]["images"] = [png(image) for image in images]
    with ollama_server(tmp_path) as created:
        with created(tmp_path / "Modelfile") as ask:
            options = {"format": {"type": "integer"}, "logprobs": True, "top_logprobs": 5}  # so that it does not stop
            answer = ask(messages=messages, options={"num_predict": 1}, **options)
            assert answer["prompt_eval_count"] == count
            theirs = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
            assert theirs == pytest.approx(expected.topk(5).values.tolist(), abs=TOLERANCE)
        with created(tmp_path / "other/Modelfile") as ask:
            with pytest.raises(urllib.error.HTTPError) as refusal:
                ask(messages=messages)
            assert b"takes no images" in refusal.value.read()


@needs("llama-server")
@pytest.mark.long
@pytest.mark.hub
def test_the_real_smolvlm_reads_a_picture_in_llama_cpp(tmp_path, capsys):
    folder = shutil.copytree(ModelFiles.find(SMOLVLM).folder, tmp_path / "model")
    shutil.copyfile(hf_hub_download(SMOLVLM, "model.safetensors"), folder / "model.safetensors")
    settings = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))  # one tile, which takes seconds
    image = PIL.Image.new("RGB", (512, 512), "white")
    PIL.ImageDraw.Draw(image).text((60, 150), "CAT", "black", font_size=200)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Read the word."}, {"type": "image"}]}]
    with served(folder, tmp_path / "model.gguf", capsys) as post:
        their_count, theirs = next_token(post, messages, [image])
        answer = post("v1/chat/completions", messages=with_urls(messages, [image]), temperature=0, max_tokens=12)
    messages[0]["content"][0]["text"] += "\n\n"  # which llama.cpp adds
    count, expected = reference(folder)[1](messages, [image])
    assert their_count == count
    assert distance(theirs, expected) < 0.1
    assert "cat" in answer["choices"][0]["message"]["content"].lower()
