"""Each family's vision tower and projector in llama.cpp's terms, for the second GGUF file that it calls `mmproj`."""

import re
from typing import ClassVar

from gguf import GGUFWriter
from torch import Tensor

from torchtune_neuron.exporting.gguf_tensors import PlannedFile, Tensors, start_header
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.models.names import EMBEDDING
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

_RESIZING = "It resizes with a coarser filter, and pads with black where training stretched."
_LARGE = 1 << 13  # pixels along the side of a square image that is larger than any processor allows

# llama.cpp's names for the modules of a tower's block.
_BLOCK = {
    "attn_q": ("self_attn.q_proj", "attention.q_proj"),
    "attn_k": ("self_attn.k_proj", "attention.k_proj"),
    "attn_v": ("self_attn.v_proj", "attention.v_proj"),
    "attn_qkv": ("attn.qkv",),
    "attn_out": ("self_attn.out_proj", "self_attn.o_proj", "attention.o_proj", "attn.proj"),
    "attn_q_norm": ("self_attn.q_norm",),
    "attn_k_norm": ("self_attn.k_norm",),
    "ffn_gate": ("mlp.gate_proj", "feed_forward.gate_proj"),
    "ffn_up": ("mlp.fc1", "mlp.linear_fc1", "mlp.up_proj", "feed_forward.up_proj"),
    "ffn_down": ("mlp.fc2", "mlp.linear_fc2", "mlp.down_proj", "feed_forward.down_proj"),
    "ln1": ("layer_norm1", "norm1", "input_layernorm", "attention_norm"),
    "ln2": ("layer_norm2", "norm2", "pre_feedforward_layernorm", "ffn_norm"),
    "attn_post_norm": ("post_attention_layernorm",),
    "ffn_post_norm": ("post_feedforward_layernorm",),
}
_BLOCK_NAMES = {name: theirs for theirs, names in _BLOCK.items() for name in names}


class Mmproj:
    """Converts a tower. Subclasses add what is particular to their family."""

    projector_type: ClassVar[str]
    names: ClassVar[dict[str, str]]  # llama.cpp's names for the modules and tensors outside the blocks
    rope_base: ClassVar[float | None] = None  # llama.cpp does not read it from the file

    def __init__(self, saved: SavedModel) -> None:
        self.processor, self.saved = saved.chat_format.require_image_processor(), saved.with_vision()
        assert self.saved.base.architecture.vision is not None
        self.spec = self.saved.base.architecture.vision
        self.tower, self.block = self.spec.tower, self.spec.tower.blocks[0]
        self.shapes = {name: shape for name, shape in self.saved.base.shapes.items() if is_vision(name)}
        self.largest = self.processor.layout(_LARGE, _LARGE)
        self.check()
        _ = self.saved.base.stored  # refuses files that lack the tower

    def check(self) -> None:
        tower, block = self.tower, self.block
        _require(block.num_heads * block.head_dim == tower.width, "attention heads of their own size")
        _require(block.num_kv_heads == block.num_heads, "grouped attention heads")
        _require((tower.rope and tower.rope.base) == self.rope_base, "its own rope_theta")
        _require(self.spec.projector.activation != "silu", "SiLU in its projector")
        # llama.cpp would take such an MLP for one from an old converter, which swapped its two matrices.
        _require(block.mlp_width != tower.width, "an MLP that is no wider than its blocks")

    def plan(self, name: str, quantize: str) -> PlannedFile:
        quantize = "f16" if quantize == "q8_0" else quantize  # a tower is small, and sensitive to rounding
        self.describe(header := start_header("clip", name))
        return PlannedFile(header, self, self.shapes, quantize)

    def describe(self, writer: GGUFWriter) -> None:
        tower, block = self.tower, self.block
        writer.add_type("mmproj")
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(self.projector_type)
        writer.add_vision_embedding_length(tower.width)
        writer.add_vision_feed_forward_length(block.mlp_width)
        writer.add_vision_block_count(len(tower.blocks))
        writer.add_vision_head_count(block.num_heads)
        writer.add_vision_attention_layernorm_eps(tower.norm_eps)
        writer.add_vision_projection_dim(self.spec.projector.width)
        writer.add_vision_patch_size(tower.patch)
        writer.add_vision_image_size(self.largest.tile_sizes[0].width)
        writer.add_vision_projector_scale_factor(tower.merge)
        writer.add_vision_spatial_merge_size(tower.merge)
        (writer.add_vision_use_silu if block.activation == "silu" else writer.add_vision_use_gelu)(True)
        mean, std = self.processor.mean_and_std
        writer.add_vision_image_mean(mean)
        writer.add_vision_image_std(std)

    def token_range(self) -> tuple[int, int] | None:
        """The fewest and the most tokens of an image, for a family whose file cannot hold them."""
        return None

    def options(self) -> list[str]:
        """Returns the options with which llama.cpp's programs size an image as training did."""
        tokens = self.token_range()
        return ["--image-min-tokens", str(tokens[0]), "--image-max-tokens", str(tokens[1])] if tokens else []

    def differences(self) -> list[str]:
        return [_RESIZING]

    def constants(self) -> Tensors:
        yield from ()

    def tensors(self, name: str, values: Tensor) -> Tensors:
        if (name := self.name_of(name)) == "v.patch_embd.weight":
            values = values.unflatten(1, (3, self.tower.patch, self.tower.patch))
        yield name, values if values.dim() else values[None]

    def name_of(self, name: str) -> str:
        name = name.split(".", 2)[2]  # without `model.` and the name of the tower or the projector
        if inner := re.fullmatch(r".*?(?:layers|blocks)\.(\d+)\.(.+?)(?:\.linear)?\.(\w+)", name):
            return f"v.blk.{inner[1]}.{_BLOCK_NAMES[inner[2]]}.{inner[3]}"
        module, _, kind = name.rpartition(".")
        return self.names.get(name) or f"{self.names[module]}.{kind}"


_SIGLIP = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
}


class _Idefics3(Mmproj):
    projector_type = "idefics3"
    names: ClassVar = _SIGLIP | {"modality_projection.proj": "mm.model.fc"}

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        if len(self.largest.tile_sizes) > 1:  # without this key, llama.cpp cuts no tiles
            writer.add_vision_preproc_image_size(self.largest.resizes[0].width)

    def differences(self) -> list[str]:
        if len(self.largest.tile_sizes) > 1:
            return [_RESIZING]
        return ["It resizes with a coarser filter, and writes two newlines before an image of one tile."]


class _Gemma3(Mmproj):
    projector_type = "gemma3"
    names: ClassVar = _SIGLIP | {
        "mm_soft_emb_norm": "mm.soft_emb_norm",
        "mm_input_projection_weight": "mm.input_projection.weight",
    }

    def tensors(self, name: str, values: Tensor) -> Tensors:
        return super().tensors(name, values + self.spec.projector.norm_offset if "soft_emb_norm" in name else values)


class _Gemma4(Mmproj):
    projector_type, rope_base = "gemma4v", 100.0
    names: ClassVar = {
        "patch_embedder.input_proj": "v.patch_embd",
        "patch_embedder.position_embedding_table": "v.position_embd.weight",
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "embedding_projection": "mm.input_projection",
    }

    def token_range(self) -> tuple[int, int]:
        """Training scales every image to the most. llama.cpp rounds up when it enlarges, so it aims for less."""
        return self.processor.token_range[1] * 9 // 10, self.processor.token_range[1]

    def differences(self) -> list[str]:
        return [
            _RESIZING,
            "It lets an image's tokens see each other in every layer. Build b9222 also normalises after the projector "
            "instead of before it, which changes every answer: check your build against `tune generate`.",
        ]

    def tensors(self, name: str, values: Tensor) -> Tensors:
        if "input_proj" in name:
            values = values.unflatten(1, (self.tower.patch, self.tower.patch, 3)).permute(0, 3, 1, 2).flatten(1)
        elif "position_embedding_table" in name:
            values = values.unflatten(0, (2, -1))
        return super().tensors(name, values)


class _Pixtral(Mmproj):
    projector_type, rope_base = "pixtral", 1e4
    names: ClassVar = {
        "patch_conv": "v.patch_embd",
        "ln_pre": "v.pre_ln",
        "norm": "mm.input_norm",
        "patch_merger.merging_layer": "mm.patch_merger",
        "linear_1": "mm.1",
        "linear_2": "mm.2",
    }

    def __init__(self, saved: SavedModel) -> None:
        super().__init__(saved)
        self.shapes[EMBEDDING] = saved.base.shapes[EMBEDDING]
        self._row_break = saved.chat_format.tokenizer.whole_tokens["[IMG_BREAK]"]

    def token_range(self) -> tuple[int, int]:
        return self.processor.token_range

    def differences(self) -> list[str]:
        return [_RESIZING, "It limits an image's area, where training limited its longer side."]

    def tensors(self, name: str, values: Tensor) -> Tensors:
        if name == EMBEDDING:  # llama.cpp puts this token between the rows of features itself
            yield "v.token_embd.img_break", values[self._row_break]
            return
        if re.search(r"\.[qk]_proj\.", name):  # it rotates adjacent pairs of a head's values, where we pair its halves
            values = values.unflatten(0, (-1, 2, self.block.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield from super().tensors(name, values)


class _Qwen(Mmproj):
    rope_base = 1e4

    def check(self) -> None:
        super().check()
        _require((self.tower.merge, self.tower.frames) == (2, 2), "its own spatial_merge_size or temporal_patch_size")

    def token_range(self) -> tuple[int, int]:
        return self.processor.token_range

    def tensors(self, name: str, values: Tensor) -> Tensors:
        if name.endswith("patch_embed.proj.weight"):
            frames = values.unflatten(1, (3, 2, self.tower.patch, self.tower.patch)).unbind(2)
            yield from zip(("v.patch_embd.weight", "v.patch_embd.weight.1"), frames, strict=True)
        else:
            yield from super().tensors(name, values)


class _Qwen25(_Qwen):
    projector_type = "qwen2.5vl_merger"
    names: ClassVar = {"merger.ln_q": "v.post_ln", "merger.mlp.0": "mm.0", "merger.mlp.2": "mm.2"}

    @property
    def _period(self) -> int:
        return [*(block.is_windowed for block in self.tower.blocks), False].index(False) + 1

    def check(self) -> None:
        super().check()
        tower = self.tower
        is_regular = (block.is_windowed == (n % self._period > 0) for n, block in enumerate(tower.blocks, 1))
        _require(all(is_regular), "windowed blocks in no regular order")
        _require(tower.window == 112 // tower.patch // tower.merge, "its own window_size")

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_vision_n_wa_pattern(self._period)

    def tensors(self, name: str, values: Tensor) -> Tensors:
        for new, tensor in super().tensors(name, values):
            if "attn_qkv" in new:
                yield from zip((new.replace("qkv", part) for part in "qkv"), tensor.chunk(3), strict=True)
            else:
                yield new, tensor


class _Qwen3(_Qwen):
    projector_type = "qwen3vl_merger"
    names: ClassVar = {
        "patch_embed.proj": "v.patch_embd",
        "pos_embed": "v.position_embd",
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
    }

    def describe(self, writer: GGUFWriter) -> None:
        super().describe(writer)
        writer.add_vision_is_deepstack_layers([index in self.tower.taps for index in range(len(self.tower.blocks))])

    def differences(self) -> list[str]:
        return [_RESIZING, "It stretches the table of positions over an image in a slightly different way."]

    def name_of(self, name: str) -> str:
        if deep := re.search(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)", name):
            return f"v.deepstack.{self.tower.taps[int(deep[1])]}.{deep[2]}"
        return super().name_of(name)


_FAMILIES: dict[str, type[Mmproj]] = {
    "idefics3": _Idefics3,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "mistral3": _Pixtral,
    "qwen2_5_vl": _Qwen25,
    "qwen3_vl": _Qwen3,
    "qwen3_5": _Qwen3,
    "qwen3_5_moe": _Qwen3,
}


def is_vision(name: str) -> bool:
    """Whether a canonical name belongs to a tower or a projector."""
    return bool(re.match(r"model\.(vision_\w+|visual|connector|multi_modal_projector|embed_vision)\.", name))


def mmproj_for(saved: SavedModel) -> Mmproj | None:
    """Returns None for a text model. If llama.cpp cannot run the tower, says why and returns None."""
    if not saved.base.has_vision:
        return None
    kind = (saved.base.wrapper or {}).get("model_type", "")
    try:
        if kind not in _FAMILIES:
            raise UserError(f"llama.cpp has no projector for {kind}.")
        return _FAMILIES[kind](saved)
    except UserError as reason:
        log.warning(f"The export takes no images. {reason} For images, use `tune serve` or transformers.")
        return None


def _require(is_supported: bool, what: str) -> None:
    if not is_supported:
        raise UserError(f"The vision tower has {what}, which llama.cpp cannot run.")
