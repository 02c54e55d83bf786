"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen 3.5, and their decoders' M-RoPE."""

import math
from dataclasses import replace
from typing import Any

from torchtune_neuron.models.hf_config import HFConfig, count, require, rope_parameters
from torchtune_neuron.models.vision.shared import named, read_blocks, read_rope_base
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.vision_specs import GridRoPE, PositionSpec, ProjectorSpec, TowerSpec, VisionSpec
from torchtune_neuron.utils.errors import UserError

_SHARED = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 3584}
_QWEN2_5 = _SHARED | {
    "depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "hidden_act": "silu", "patch_size": 14,
    "window_size": 112, "fullatt_block_indexes": (7, 15, 23, 31),
}  # fmt: skip
_QWEN3 = _SHARED | {
    "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "hidden_act": "gelu_pytorch_tanh", "patch_size": 16,
    "num_position_embeddings": 2304, "deepstack_visual_indexes": (8, 16, 24),
}  # fmt: skip
_TOWER = named("tower", "visual", {"patch_proj": "patch_embed.proj", "positions": "pos_embed"})
_BLOCK = {
    "attention_norm": "norm1", "attention.qkv_proj": "attn.qkv", "attention.o_proj": "attn.proj", "mlp_norm": "norm2",
}  # fmt: skip
_MERGER = {"up_proj": "linear_fc1", "out_proj": "linear_fc2"}
_QWEN2_5_NAMES = (
    _TOWER
    | named("tower.layers.*", "visual.blocks.*", _BLOCK)
    | named("projector.main", "visual.merger", {"norm": "ln_q", "up_proj": "mlp.0", "out_proj": "mlp.2"})
)
_PLAIN_MLP = {"mlp.up_proj": "mlp.linear_fc1", "mlp.down_proj": "mlp.linear_fc2"}
_QWEN3_NAMES = (
    _TOWER
    | named("tower.layers.*", "visual.blocks.*", _BLOCK | _PLAIN_MLP)
    | named("projector.main", "visual.merger", _MERGER)
    | named("projector.deep.*", "visual.deepstack_merger_list.*", _MERGER)
)


def read_qwen2_5_vl(config: HFConfig, text: Architecture) -> VisionSpec:
    given = _QWEN2_5 | config["vision_config"]
    tower = _read_tower(given, is_gated=True, norm="rms")
    window = count(given, "window_size") // tower.merge // tower.patch
    if not window:
        raise UserError(f"window_size={given['window_size']} is smaller than one token's square of pixels")
    full = given["fullatt_block_indexes"]
    blocks = tuple(replace(block, is_windowed=index not in full) for index, block in enumerate(tower.blocks))
    sections = _sections(text, [16, 24, 24])
    if sum(sections) != _frequencies(text):
        raise UserError(f"mrope_section must add up to {_frequencies(text)}, half the size of an attention head")
    return VisionSpec(
        tower=replace(tower, blocks=blocks, window=window),
        projector=_read_projector(given, tower, text),
        rope_axes=tuple(axis for axis, size in enumerate(sections) for _ in range(size)),
        renames=_QWEN2_5_NAMES,
    )


def read_qwen3_vl(config: HFConfig, text: Architecture) -> VisionSpec:
    return _read_qwen3(_QWEN3 | config["vision_config"], text, [24, 20, 20])


def read_qwen3_5(config: HFConfig, text: Architecture) -> VisionSpec:
    # transformers ignores this key for Qwen 3.5, whose checkpoints have no weights for DeepStack.
    return _read_qwen3(_QWEN3 | config["vision_config"] | {"deepstack_visual_indexes": ()}, text, [11, 11, 10])


def _read_qwen3(given: HFConfig, text: Architecture, default_sections: list[int]) -> VisionSpec:
    positions = PositionSpec(kind="resized", side=math.isqrt(count(given, "num_position_embeddings")))
    if positions.rows != given["num_position_embeddings"]:
        raise UserError("num_position_embeddings must be a square number")
    taps = tuple(given["deepstack_visual_indexes"])
    tower = _read_tower(given, is_gated=False, norm="layer", patch_bias=True, positions=positions, taps=taps)
    if taps != tuple(index for index in range(len(tower.blocks)) if index in taps):
        raise UserError("deepstack_visual_indexes must list blocks of the tower, in order")
    sections = _sections(text, default_sections)
    return VisionSpec(
        tower=tower,
        projector=_read_projector(given, tower, text),
        rope_axes=tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(_frequencies(text))),
        renames=_QWEN3_NAMES,
    )


def _read_tower(given: HFConfig, *, is_gated: bool, **options: Any) -> TowerSpec:
    require(given, "in_channels", 3)
    usual_keys = {"num_hidden_layers": count(given, "depth"), "num_attention_heads": count(given, "num_heads")}
    return TowerSpec(
        width=given["hidden_size"],
        patch=count(given, "patch_size"),
        merge=count(given, "spatial_merge_size"),
        blocks=read_blocks(given | usual_keys, bias=True, is_packed=True, is_gated=is_gated),
        norm_eps=1e-6,
        frames=count(given, "temporal_patch_size"),
        rope=GridRoPE(kind="rows first", base=read_rope_base(given, 1e4)),
        **options,
    )


def _read_projector(given: HFConfig, tower: TowerSpec, text: Architecture) -> ProjectorSpec:
    require(given, "out_hidden_size", text.hidden_size)
    return ProjectorSpec(width=text.hidden_size, norm=tower.norm, mlp_width=tower.cell_width, bias=True)


def _sections(text: Architecture, default: list[int]) -> list[int]:
    """Returns how many of RoPE's frequencies read a slot's first position, its row and its column."""
    sections = rope_parameters(text.hf_config).get("mrope_section", default)
    if len(sections) != 3:
        raise UserError(f"mrope_section must have three numbers, not {sections}")
    return sections


def _frequencies(text: Architecture) -> int:
    return text.attentions[0].rope.dim // 2
