"""SmolVLM (`idefics3`) and Gemma 3, whose towers are SigLIP."""

import math

from torchtune_neuron.models.hf_config import HFConfig, count
from torchtune_neuron.models.vision.shared import named, read_blocks
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.vision_specs import PositionSpec, ProjectorSpec, TowerSpec, VisionSpec
from torchtune_neuron.utils.errors import UserError

_DEFAULTS = {
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
    "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
}  # fmt: skip
_TOWER = {
    "patch_proj": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding",
    "last_norm": "post_layernorm",
}
_BLOCK = {
    "attention_norm": "layer_norm1", "attention": "self_attn", "attention.o_proj": "self_attn.out_proj",
    "mlp_norm": "layer_norm2", "mlp.up_proj": "mlp.fc1", "mlp.down_proj": "mlp.fc2",
}  # fmt: skip


def read_idefics3(config: HFConfig, text: Architecture) -> VisionSpec:
    tower = _DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32} | config["vision_config"]
    return VisionSpec(
        tower=_read_tower(tower, count({"scale_factor": 2} | config, "scale_factor"), pools=False),
        projector=ProjectorSpec(width=text.hidden_size),
        renames=_names("vision_model") | named("projector.main", "connector", {"out_proj": "modality_projection.proj"}),
    )


def read_gemma3(config: HFConfig, text: Architecture) -> VisionSpec:
    tower, tokens = (
        _DEFAULTS | config["vision_config"],
        count({"mm_tokens_per_image": 256} | config, "mm_tokens_per_image"),
    )
    merge = _side(tower) // math.isqrt(tokens)
    if merge**2 * tokens != _side(tower) ** 2:
        raise UserError(f"{_side(tower)} x {_side(tower)} patches cannot be pooled into {tokens} tokens")
    projector = {"norm": "mm_soft_emb_norm", "out_proj.weight": "mm_input_projection_weight"}
    return VisionSpec(
        tower=_read_tower(tower, merge, pools=True),
        projector=ProjectorSpec(
            width=text.hidden_size, norm="rms", norm_eps=tower["layer_norm_eps"], norm_offset=1.0, is_transposed=True
        ),
        sees_ahead="all layers",
        renames=_names("vision_tower") | named("projector.main", "multi_modal_projector", projector),
    )


def _read_tower(tower: HFConfig, merge: int, *, pools: bool) -> TowerSpec:
    if _side(tower) % merge:
        raise UserError(f"{_side(tower)} x {_side(tower)} patches cannot be joined in squares of {merge} x {merge}")
    return TowerSpec(
        width=tower["hidden_size"],
        patch=tower["patch_size"],
        merge=merge,
        blocks=read_blocks(tower, bias=True),
        norm="layer",
        norm_eps=tower["layer_norm_eps"],
        patch_bias=True,
        positions=PositionSpec(kind="square", side=_side(tower)),
        last_norm=True,
        pools=pools,
    )


def _side(tower: HFConfig) -> int:
    return count(tower, "image_size") // count(tower, "patch_size")


def _names(tower: str) -> dict[str, str]:
    return named("tower", tower, _TOWER) | named("tower.layers.*", f"{tower}.encoder.layers.*", _BLOCK)
