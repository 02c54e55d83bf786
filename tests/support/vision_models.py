"""Tiny random models that take images, written by transformers with a tokenizer, a chat template and a processor."""

import importlib
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import tokenizers
import torch

from tests.support import tiny

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FIRST_ADDED = 340  # the id of a family's first special token


class _Family(NamedTuple):
    model_type: str
    text: dict
    outer: dict  # the rest of config.json
    tokens: dict  # special tokens, each with the keys that name its id in config.json, and itself in the tokenizer
    placeholder: str  # what the chat template writes for an image
    processor: dict
    image_processor: dict


def _text(family, **changes):
    kind, own = tiny.ALL_FAMILIES[family]
    return {"model_type": kind} | own | changes


_HALVES = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {"do_normalize": True, "image_mean": [0.481, 0.458, 0.408], "image_std": [0.269, 0.261, 0.276]}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {
    "depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4,
}  # fmt: skip
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256}
_SEES_AHEAD = {"use_bidirectional_attention": "vision"}


def _qwen(model_type, text, sections, tower, processor="Qwen3VLProcessor"):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    names = {"image_pad": "image", "video_pad": "video", "vision_start": "vision_start", "vision_end": "vision_end"}
    pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2, "resample": 3}
    return _Family(
        model_type,
        text | {"model_type": f"{model_type}_text", "rope_parameters": rope},
        {"vision_config": tower},
        {f"<|{token}|>": (f"{name}_token_id", None) for token, name in names.items()},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"processor_class": processor},
        pixels | _CLIP | {"temporal_patch_size": 2, "size": {"shortest_edge": 256, "longest_edge": 2048}},
    )


def _gemma4(model_type, text, tower, name="Gemma4"):
    pixels = {"image_processor_type": f"{name}ImageProcessor", "patch_size": 4, "pooling_kernel_size": 3, "resample": 3}
    return _Family(
        model_type,
        text,
        {"vision_config": tower},
        {
            "<|image|>": ("image_token_id", "image_token"),
            "<|image>": ("boi_token_id", "boi_token"),
            "<image|>": ("eoi_token_id", "eoi_token"),
            "<|video|>": ("video_token_id", None),
            "<|audio|>": ("audio_token_id", "audio_token"),
            "<|audio>": ("boa_token_id", "boa_token"),
            "<audio|>": ("eoa_token_index", "eoa_token"),
        },
        "<|image|>",
        {"processor_class": f"{name}Processor", "image_seq_length": 70},
        pixels | {"max_soft_tokens": 70, "do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
    )


_TILE_NAMES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_FAMILIES = {
    "idefics3": _Family(
        "idefics3",
        _text("llama"),
        {"vision_config": _TOWER | {"image_size": 16}, "scale_factor": 2},
        {"<image>": ("image_token_id", None)}
        | dict.fromkeys(["<fake_token_around_image>", "<global-img>", *_TILE_NAMES], (None, None))
        | {"<end_of_utterance>": (None, None)},
        "<image>",
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {"image_processor_type": "Idefics3ImageProcessor", "resample": 1, "do_image_splitting": True}
        | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        | _HALVES,
    ),
    "qwen3_5": _qwen("qwen3_5", _text("qwen3_5", head_dim=32), [2, 1, 1], _QWEN3_TOWER),
    "qwen3_5_moe": _qwen("qwen3_5_moe", _text("qwen3_5_moe", head_dim=32), [2, 1, 1], _QWEN3_TOWER),
    "qwen3_vl": _qwen(
        "qwen3_vl", _text("qwen3", num_hidden_layers=3), [4, 2, 2], _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
    ),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl", {}, [1, 2, 1], _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "gemma3": _Family(
        "gemma3",
        _text("gemma3", tie_word_embeddings=True),
        {"vision_config": _TOWER | {"image_size": 32, "vision_use_head": False}, "mm_tokens_per_image": 16},
        {
            "<image_soft_token>": ("image_token_index", "image_token"),
            "<start_of_image>": ("boi_token_index", "boi_token"),
            "<end_of_image>": ("eoi_token_index", "eoi_token"),
        },
        "<start_of_image>",
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        {"image_processor_type": "Gemma3ImageProcessor", "resample": 2, "size": {"height": 32, "width": 32}} | _HALVES,
    ),
    # Like E2B: per-layer inputs, shared keys and values, clamps in the tower, and causal attention.
    "gemma4": _gemma4(
        "gemma4",
        _text("gemma4", vocab_size_per_layer_input=384, tie_word_embeddings=True),
        _GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    # Like 26B-A4B: experts, a standardised tower, and an image's tokens see each other in the sliding layers.
    "gemma4_moe": _gemma4("gemma4", _text("gemma4_moe", **_SEES_AHEAD), _GEMMA4_TOWER | {"standardize": True}),
    "gemma4_unified": _gemma4(
        "gemma4_unified",
        _text("gemma4_unified", sliding_window=72, **_SEES_AHEAD),
        {"patch_size": 4, "mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 80},
        "Gemma4Unified",
    ),
    "mistral3": _Family(
        "mistral3",
        _text("ministral3"),
        {"vision_config": _TOWER | {"model_type": "pixtral", "image_size": 40, "hidden_act": "silu"}},
        {"[IMG]": ("image_token_index", None), "[IMG_BREAK]": (None, None), "[IMG_END]": (None, None)},
        "[IMG]",
        {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        {"image_processor_type": "PixtralImageProcessor", "resample": 3, "size": {"longest_edge": 40}, "patch_size": 4}
        | _CLIP,
    ),
}  # fmt: skip
VISION_FAMILIES = tuple(_FAMILIES)


def vision_model(family, seed=0, text=None, vision=None):
    """Returns a model in which every stored tensor is random. `text` and `vision` change its two configs."""
    import transformers

    own = _FAMILIES[family]
    sizes = tiny._SIZES | {"vocab_size": 384, "max_position_embeddings": 1024, "pad_token_id": 330}
    text = sizes | own.text | (text or {})
    ids = {key: _FIRST_ADDED + index for index, (key, _) in enumerate(own.tokens.values()) if key}
    settings = own.outer | ids | {"text_config": text, "tie_word_embeddings": text.get("tie_word_embeddings", False)}
    settings["vision_config"] = settings["vision_config"] | (vision or {})
    config = transformers.AutoConfig.for_model(own.model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        tensor.normal_(_mean_of(name, tensor), 0.15, generator=generator)
    return model.eval()


def _mean_of(name, tensor):
    if name.endswith(("_min", "_max")):  # near enough to zero that the clamps act
        return -1.5 if name.endswith("_min") else 1.5
    if name.endswith("A_log"):
        return -4.0
    return float("scal" in name or (tensor.ndim == 1 and not name.endswith("std_bias") and bool((tensor == 1).all())))


def write_vision_model(folder, family, dtype=torch.float32, **changes):
    folder, own = Path(folder), _FAMILIES[family]
    vision_model(family, **changes).to(dtype).save_pretrained(folder)
    _write_tokenizer(folder, own)
    pixels = own.image_processor | {"do_resize": True, "do_rescale": True, "do_convert_rgb": True}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | {"rescale_factor": 1 / 255}))
    (folder / "processor_config.json").write_text(json.dumps(own.processor))
    return folder


def _write_tokenizer(folder, own):
    tiny.write_tokenizer(folder, template=None)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    unused = [f"<unused{index}>" for index in range(backend.get_vocab_size(), _FIRST_ADDED)]
    backend.add_special_tokens([*unused, *own.tokens])
    backend.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    if named := {name: token for token, (_, name) in own.tokens.items() if name}:
        settings |= named | {"extra_special_tokens": named}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + own.placeholder + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}"
    )
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", content))


def hf_processor(folder):
    """Returns transformers' processor for a folder, with its Pillow backend.

    `AutoProcessor` loads those of SmolVLM and Gemma 3. The others need torchvision, mostly for videos, so they are put
    together here without it.
    """
    import transformers

    settings = json.loads(Path(folder, "processor_config.json").read_text())
    name = settings["processor_class"]
    if name == "PixtralProcessor":
        return _pixtral_processor(folder, settings)
    if not name.startswith(("Qwen", "Gemma4")):
        return transformers.AutoProcessor.from_pretrained(folder)
    if name.startswith("Qwen"):
        parts = {"image_processor": transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)}
    else:
        pixels = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)
        if "Unified" in name:  # which has no Pillow backend. It is Gemma 4's, with a whole cell as one patch.
            pixels.patch_size, pixels.pooling_kernel_size = pixels.patch_size * pixels.pooling_kernel_size, 1
        name, parts = "Gemma4Processor", {"image_processor": pixels, "feature_extractor": None}
    unchecked = type(name, (getattr(transformers, name),), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return unchecked(**parts, tokenizer=tokenizer, video_processor=None, chat_template=tokenizer.chat_template)


def _pixtral_processor(folder, settings):
    import transformers

    package = "transformers.models.pixtral"
    pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", pillow)  # for one function, which both have
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor(
        pillow.PixtralImageProcessorPil.from_pretrained(folder),
        tokenizer,
        settings["patch_size"],
        settings["spatial_merge_size"],
        tokenizer.chat_template,
    )


def hf_inputs(processor, messages, images, add_generation_prompt=False):
    """Returns the arguments of transformers' model for one chat, whose parts `{"type": "image"}` take `images`."""
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=add_generation_prompt)
    given = {"images": [list(images)]} if images else {}
    inputs = processor(text=[text], **given, add_special_tokens=False, return_tensors="pt")
    return {key: value for key, value in inputs.items() if key != "num_soft_tokens_per_image"}


def picture(seed, width=37, height=26):
    """Returns a Pillow image of random pixels."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def image_chat(question, answer=None, images=1):
    parts = [*[{"type": "image"}] * images, {"type": "text", "text": question}]
    reply = [] if answer is None else [{"role": "assistant", "content": [{"type": "text", "text": answer}]}]
    return [{"role": "user", "content": parts}, *reply]
