"""The decoder that every model family uses, and its components."""

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.attention.layer import Attention
from torchtune_neuron.modules.block import Block
from torchtune_neuron.modules.decoder import TransformerDecoder
from torchtune_neuron.modules.embedding import Embedding
from torchtune_neuron.modules.linear import Linear, local
from torchtune_neuron.modules.mlp import GatedMLP
from torchtune_neuron.modules.norm import RMSNorm
from torchtune_neuron.modules.rope import RoPE
from torchtune_neuron.modules.target_logits import Chunk, TargetLogits
from torchtune_neuron.modules.weight_specs import Fused, Piece, Renamed, WeightSpec

__all__ = [
    "Architecture",
    "Attention",
    "Block",
    "Chunk",
    "Embedding",
    "Fused",
    "GatedMLP",
    "Linear",
    "Piece",
    "RMSNorm",
    "Renamed",
    "RoPE",
    "TargetLogits",
    "TransformerDecoder",
    "WeightSpec",
    "local",
]
