"""Converts state dicts between Hugging Face's names and ours. No tensor is changed or copied."""

import re

from torch import Tensor

from torchtune_neuron.models.names import decoder_name, hf_name, tune_name
from torchtune_neuron.utils.errors import UserError

__all__ = ["hf_to_tune", "tune_to_hf"]

_KNOWN = re.compile(
    r"(embedding|norm|head)\.weight|layers\.\d+\."
    r"((attention|mlp)(_out)?_norm\.weight|attention\.[qk]_norm\.weight"
    r"|(attention\.[qkvo]|mlp\.(gate|up|down))_proj\.(weight|bias))"
)


def hf_to_tune(
    state_dict: dict[str, Tensor],
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    dim: int | None = None,
    head_dim: int | None = None,
) -> dict[str, Tensor]:
    """Renames Hugging Face's tensors to ours.

    The size arguments are only checked against the shapes. An output head that equals the embedding is treated as tied,
    and left out.
    """
    output_norms = any("pre_feedforward_layernorm" in name for name in state_dict)
    converted = {}
    for stored, tensor in state_dict.items():
        if name := decoder_name(stored):
            converted[_known(tune_name(name, output_norms), stored)] = tensor
    _check_sizes(converted, num_heads, num_kv_heads, dim, head_dim)
    head, embedding = converted.get("head.weight"), converted.get("embedding.weight")
    if head is not None and embedding is not None and head.equal(embedding):
        del converted["head.weight"]
    return converted


def tune_to_hf(
    state_dict: dict[str, Tensor],
    num_heads: int | None = None,
    num_kv_heads: int | None = None,
    dim: int | None = None,
    head_dim: int | None = None,
) -> dict[str, Tensor]:
    """Renames our tensors to Hugging Face's. The size arguments are only checked against the shapes."""
    output_norms = any("_out_norm" in name for name in state_dict)
    _check_sizes(state_dict, num_heads, num_kv_heads, dim, head_dim)
    return {hf_name(_known(name, name), output_norms): tensor for name, tensor in state_dict.items()}


def _known(name: str, given: str) -> str:
    if not _KNOWN.fullmatch(name):
        raise UserError(f"'{given}' is not a parameter of a Llama, Mistral, Gemma or Qwen decoder in this format.")
    return name


def _check_sizes(
    state_dict: dict[str, Tensor], heads: int | None, kv_heads: int | None, dim: int | None, head_dim: int | None
) -> None:
    for name, queries in state_dict.items():
        if name.endswith("q_proj.weight"):
            size = head_dim or (heads and len(queries) // heads)
            keys = state_dict.get(name.replace("q_proj", "k_proj"))
            claims = {
                "dim": (dim, queries.shape[1]),
                "num_heads": (heads and size and heads * size, len(queries)),
                "num_kv_heads": (
                    keys is not None and kv_heads and size and kv_heads * size,
                    keys is not None and len(keys),
                ),
            }
            for argument, (claimed, actual) in claims.items():
                if claimed and claimed != actual:
                    raise UserError(
                        f"{argument} does not fit {name}: it implies {claimed} where the tensors have {actual}."
                    )
