"""Gemma 4's tower, and the embedding of pixels that Gemma 4 12B (`gemma4_unified`) has in place of one."""

from torchtune_neuron.models.hf_config import HFConfig, count, require
from torchtune_neuron.models.vision.shared import named, read_blocks, read_rope_base
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.vision.layers import LIMITS
from torchtune_neuron.modules.vision_specs import GridRoPE, PositionSpec, ProjectorSpec, TowerSpec, VisionSpec

_SHARED = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
_DEFAULTS = _SHARED | {
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
    "num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh",
    "position_embedding_size": 10_240,
}  # fmt: skip
_UNIFIED_DEFAULTS = _SHARED | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}

_LINEAR = {f"attention.{x}_proj": f"self_attn.{x}_proj" for x in "qkvo"}
_LINEAR |= {f"mlp.{x}_proj": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
    **{ours: f"{theirs}.linear" for ours, theirs in _LINEAR.items()},
    **{f"{ours}.{limit}": f"{theirs}.{limit}" for ours, theirs in _LINEAR.items() for limit in LIMITS},
}
_TOWER = {"patch_proj": "patch_embedder.input_proj", "positions.weight": "patch_embedder.position_embedding_table"}
_EMBEDDER = {
    "pixel_norm": "patch_ln1", "patch_proj": "patch_dense", "patch_norm": "patch_ln2",
    "positions.weight": "pos_embedding", "first_norm": "pos_norm",
}  # fmt: skip
_PROJECTOR = named("projector.main", "embed_vision", {"out_proj": "embedding_projection"})


def read_gemma4(config: HFConfig, text: Architecture) -> VisionSpec:
    given = _DEFAULTS | config["vision_config"]
    require(given, "attention_bias", False)
    blocks = read_blocks(
        given | {"hidden_act": given["hidden_activation"]},
        num_kv_heads=count(given, "num_key_value_heads"),
        head_dim=count(given, "head_dim"),
        is_gated=True,
        output_norms=True,
        head_norms=True,
        is_clamped=bool(given.get("use_clipped_linears")),
    )
    tower = TowerSpec(
        width=given["hidden_size"],
        patch=count(given, "patch_size"),
        merge=count(given, "pooling_kernel_size"),
        blocks=blocks,
        norm="rms",
        norm_eps=given["rms_norm_eps"],
        channels_last=True,
        centres_pixels=True,
        positions=PositionSpec(kind="columns, rows", side=count(given, "position_embedding_size")),
        rope=GridRoPE(kind="split", base=read_rope_base(given, 100.0)),
        pools=True,
        output_scale=given["hidden_size"] ** 0.5,
        standardises=bool(given.get("standardize")),
    )
    names = named("tower", "vision_tower", _TOWER) | named("tower.layers.*", "vision_tower.encoder.layers.*", _BLOCK)
    return VisionSpec(
        tower=tower,
        projector=_read_projector(given, text),
        sees_ahead="sliding layers" if _sees_ahead(text) else None,
        slot_token=text.hf_config.get("pad_token_id") or 0,
        renames=names | _PROJECTOR,
    )


def read_gemma4_unified(config: HFConfig, text: Architecture) -> VisionSpec:
    given = _UNIFIED_DEFAULTS | config["vision_config"]
    require(given, "output_proj_dims", count(given, "mm_embed_dim"))
    tower = TowerSpec(
        width=given["mm_embed_dim"],
        patch=count(given, "patch_size") * count(given, "pooling_kernel_size"),
        merge=1,
        blocks=(),
        norm="layer",
        norm_eps=1e-5,
        patch_bias=True,
        channels_last=True,
        patch_norms=True,
        positions=PositionSpec(kind="pairs", side=count(given, "mm_posemb_size")),
        first_norm=True,
    )
    return VisionSpec(
        tower=tower,
        projector=_read_projector(given, text),
        # As in transformers' `forward` for this class, and unlike in the other Gemma 4 models.
        sees_ahead="all layers" if _sees_ahead(text, default="vision") else None,
        renames=named("tower", "embed_vision", _EMBEDDER) | _PROJECTOR,
    )


def _read_projector(given: HFConfig, text: Architecture) -> ProjectorSpec:
    return ProjectorSpec(width=text.hidden_size, norm="weightless", norm_eps=given["rms_norm_eps"])


def _sees_ahead(text: Architecture, default: str | None = None) -> bool:
    return text.hf_config.get("use_bidirectional_attention", default) == "vision"
