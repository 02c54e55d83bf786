"""Mistral 3, whose tower is Pixtral."""

from typing import Any

from torchtune_neuron.models.hf_config import HFConfig, count, read_activation, require
from torchtune_neuron.models.vision.shared import named, read_blocks, read_rope_base
from torchtune_neuron.modules import Architecture
from torchtune_neuron.modules.vision_specs import GridRoPE, ProjectorSpec, TowerSpec, VisionSpec

_DEFAULTS = {
    "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
    "patch_size": 16, "hidden_act": "gelu",
}  # fmt: skip
_OUTER_DEFAULTS: HFConfig = {"spatial_merge_size": 2, "projector_hidden_act": "gelu"}
_PROJECTOR = {"merge_proj": "patch_merger.merging_layer", "up_proj": "linear_1", "out_proj": "linear_2"}
_NAMES = (
    named("tower", "vision_tower", {"patch_proj": "patch_conv", "first_norm": "ln_pre"})
    | named("tower.layers.*", "vision_tower.transformer.layers.*", {"mlp_norm": "ffn_norm", "mlp": "feed_forward"})
    | named("projector.main", "multi_modal_projector", _PROJECTOR)
)


def read_mistral3(config: HFConfig, text: Architecture) -> VisionSpec:
    given = _DEFAULTS | config["vision_config"]
    config = _OUTER_DEFAULTS | config
    require(config, "vision_feature_layer", -1)
    activation: Any = read_activation(config["projector_hidden_act"])
    tower = TowerSpec(
        width=given["hidden_size"],
        patch=count(given, "patch_size"),
        merge=count(config, "spatial_merge_size"),
        blocks=read_blocks(given, is_gated=True),
        norm="rms",
        norm_eps=1e-5,
        rope=GridRoPE(kind="alternating", base=read_rope_base(given, 1e4)),
        first_norm=True,
    )
    projector = ProjectorSpec(
        width=text.hidden_size,
        norm="rms",
        norm_eps=text.norm_eps,
        merges_channels=True,
        mlp_width=text.hidden_size,
        activation=activation,
        bias=bool(config.get("multimodal_projector_bias")),
    )
    return VisionSpec(tower=tower, projector=projector, renames=_NAMES)
