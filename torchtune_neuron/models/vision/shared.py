"""What the readers of all vision towers share."""

from typing import Any

from torchtune_neuron.models.hf_config import HFConfig, count, layer_count, read_activation, require
from torchtune_neuron.modules.vision_specs import TowerBlockSpec
from torchtune_neuron.utils.errors import UserError


def read_blocks(tower: HFConfig, **options: Any) -> tuple[TowerBlockSpec, ...]:
    """Reads a tower's blocks from the usual keys. `options` sets further fields of `TowerBlockSpec`."""
    require(tower, "num_channels", 3)
    width, heads = count(tower, "hidden_size"), count(tower, "num_attention_heads")
    if "head_dim" not in options and width % heads:
        raise UserError(f"a width of {width} cannot be divided among {heads} attention heads")
    usual: dict[str, Any] = {
        "num_heads": heads,
        "num_kv_heads": heads,
        "head_dim": width // heads,
        "mlp_width": count(tower, "intermediate_size"),
        "activation": read_activation(tower["hidden_act"]),
    }
    count(tower, "num_hidden_layers")
    return (TowerBlockSpec(**usual | options),) * layer_count(tower)


def read_rope_base(tower: HFConfig, default: float) -> float:
    given = tower.get("rope_scaling") or tower.get("rope_parameters") or {}
    for key in ("rope_type", "type"):
        require(given, key, "axial", "default")
    return given.get("rope_theta") or tower.get("rope_theta") or default


def named(ours: str, theirs: str, parts: dict[str, str]) -> dict[str, str]:
    """Returns the renames for the module `vision.{ours}` and its parts, which transformers has at `model.{theirs}`."""
    renames = {f"vision.{ours}.{part}": f"model.{theirs}.{name}" for part, name in parts.items()}
    return renames | {f"vision.{ours}": f"model.{theirs}"}
