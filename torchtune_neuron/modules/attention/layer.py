"""Grouped-query attention."""

from torch import Tensor, nn
from torch.compiler import is_compiling

from torchtune_neuron.modules.architecture import Architecture
from torchtune_neuron.modules.layer_specs import AttentionSpec
from torchtune_neuron.modules.linear import Linear, add_projections, fuse
from torchtune_neuron.modules.mixer import Attend, AttendingMixer
from torchtune_neuron.modules.norm import RMSNorm
from torchtune_neuron.modules.rope import Rotation


class Attention(AttendingMixer):
    compiles_whole = True
    spec: AttentionSpec
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear

    def __init__(self, architecture: Architecture, spec: AttentionSpec, index: int) -> None:
        super().__init__(spec, index)
        self.qkv_proj: Linear | None = None
        add_projections(self, spec.projections(architecture.hidden_size), architecture.init_std)
        self.fusable = ("q_proj", "k_proj", "v_proj") if hasattr(self, "v_proj") else ()
        self.q_norm = self._norm(architecture, spec.num_heads)
        self.k_norm = self._norm(architecture, spec.num_kv_heads)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        projected = self.qkv_proj(x) if self.qkv_proj else (self.q_proj(x), self.k_proj(x), self.v_proj(x))
        # Head counts are inferred from the shapes, so that this also works on a shard.
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in projected)
        q, k = self._rotated(self.q_norm(q), rotation), self._rotated(self.k_norm(k), rotation)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), self._apart(v).transpose(1, 2), self)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def fuse(self) -> None:
        fuse(self, self.fusable, "qkv_proj")

    def _apart(self, v: Tensor) -> Tensor:
        """Copies the values out of a fused projection's output.

        A view would keep the queries and keys in memory until backward, which does not need them.
        """
        return v.contiguous() if v.requires_grad and not (self.spec.qk_norm or is_compiling()) else v

    def _norm(self, architecture: Architecture, heads: int) -> nn.Module:
        if not self.spec.qk_norm:
            return nn.Identity()
        return RMSNorm(self.head_dim, architecture.norm_eps, architecture.norm_offset)

    def _rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        return rotation.apply(x)
