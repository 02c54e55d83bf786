"""What one layer is made of: a mixer, which moves information between tokens, and a feed-forward part."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torchtune_neuron.modules.rope import NO_ROPE, RoPE


class Projection(NamedTuple):
    outputs: int
    inputs: int
    bias: bool = False
    cuts: tuple[int, ...] = ()  # the widths into which one stored matrix's output is split
    experts: int = 1  # how many such matrices are stacked

    @property
    def weights(self) -> int:
        return self.experts * self.outputs * self.inputs


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    name: ClassVar[str] = "attention"

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RoPE
    window: int | None = None
    scale: float | None = None  # 1 / sqrt(head_dim)
    cap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    is_packed: bool = False  # q, k and v are stored as one matrix
    qk_norm: Literal["each head", "all heads", "weightless"] | None = None
    gate: Literal["in q_proj", "gate_proj"] | None = None  # whose sigmoid multiplies the heads' outputs
    has_sinks: bool = False  # each head's softmax has one more, learned logit
    normalises_values: bool = False
    values_from_keys: bool = False
    kv_source: int | None = None  # the earlier layer whose keys and values this one reads

    @property
    def is_plain(self) -> bool:
        """Whether it is Llama's attention, at most with a norm on each head."""
        others = (self.gate, self.has_sinks, self.normalises_values, self.values_from_keys, self.rope.query_growth)
        is_whole = self.rope.dim == self.head_dim and self.kv_source is None
        return is_whole and self.qk_norm in (None, "each head") and not any(others)

    def projections(self, hidden: int) -> dict[str, Projection]:
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        widths = {"q_proj": queries * (2 if self.gate == "in q_proj" else 1)}
        if self.kv_source is None:
            widths |= {"k_proj": keys} if self.values_from_keys else {"k_proj": keys, "v_proj": keys}
        found = {name: Projection(width, hidden, self.qkv_bias) for name, width in widths.items()}
        if self.is_packed:
            found = {"qkv_proj": Projection(sum(widths.values()), hidden, self.qkv_bias, tuple(widths.values()))}
        gate = {"gate_proj": Projection(queries, hidden)} if self.gate == "gate_proj" else {}
        return found | gate | {"o_proj": Projection(hidden, queries, self.output_bias)}

    def other_parameters(self, hidden: int) -> int:
        norms = {"each head": 1 + (self.kv_source is None), "all heads": self.num_heads + self.num_kv_heads}
        return norms.get(self.qk_norm or "", 0) * self.head_dim + self.has_sinks * self.num_heads


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """A gated delta layer."""

    name: ClassVar[str] = "delta"
    rope: ClassVar[RoPE] = NO_ROPE

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    is_packed: bool = False  # its inputs are stored as two matrices, grouped by key head

    @property
    def channels(self) -> int:
        """The width of queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def projections(self, hidden: int) -> dict[str, Projection]:
        values, heads = self.value_heads * self.value_dim, self.value_heads
        widths = {"qkv": self.channels, "z": values, "b": heads, "a": heads}
        widths = {"qkvz": self.channels + values, "ba": 2 * heads} if self.is_packed else widths
        inputs = {f"in_proj_{name}": Projection(width, hidden) for name, width in widths.items()}
        return inputs | {"out_proj": Projection(hidden, values)}

    def other_parameters(self, hidden: int) -> int:
        return self.channels * self.taps + 2 * self.value_heads + self.value_dim


@dataclass(frozen=True, kw_only=True)
class ConvSpec:
    """A short convolution between two gates."""

    name: ClassVar[str] = "conv"
    rope: ClassVar[RoPE] = NO_ROPE

    taps: int
    bias: bool = False

    def projections(self, hidden: int) -> dict[str, Projection]:
        return {
            "in_proj": Projection(3 * hidden, hidden, self.bias, (hidden,) * 3),
            "out_proj": Projection(hidden, hidden, self.bias),
        }

    def other_parameters(self, hidden: int) -> int:
        return hidden * (self.taps + self.bias)


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    width: int
    bias: bool = False
    is_packed: bool = False  # gate and up are stored as one matrix

    def projections(self, hidden: int) -> dict[str, Projection]:
        found = dict.fromkeys(("gate_proj", "up_proj"), Projection(self.width, hidden, self.bias))
        if self.is_packed:
            found = {"gate_up_proj": Projection(2 * self.width, hidden, self.bias, (self.width,) * 2)}
        return found | {"down_proj": Projection(hidden, self.width, self.bias)}


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Experts, of which a router picks some for each token. A layer's dense MLP, if it has one, runs beside them."""

    count: int
    top_k: int
    width: int
    renormalises: bool = True
    bias: bool = False
    is_transposed: bool = False  # an expert's matrix is [inputs, outputs]
    clamp: tuple[float, float] | None = None  # the limit and the slope of a clamped gate, whose columns alternate
    has_own_norms: bool = False  # in place of a learned gate on the dense MLP

    def projections(self, hidden: int) -> dict[str, Projection]:
        return {
            "gate_up_proj": Projection(2 * self.width, hidden, self.bias, experts=self.count),
            "down_proj": Projection(hidden, self.width, self.bias, experts=self.count),
        }


Mixer = AttentionSpec | DeltaSpec | ConvSpec


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: Mixer
    mlp: MLPSpec | None
    experts: ExpertsSpec | None = None
    input_width: int = 0  # of an input that the layer gets from the tokens themselves
    has_scalar: bool = False  # a stored constant multiplies its output

    @property
    def kv_source(self) -> int | None:
        """The earlier layer whose keys and values this one reads, if any."""
        return self.mixer.kv_source if isinstance(self.mixer, AttentionSpec) else None

    def projections(self, hidden: int) -> dict[str, Projection]:
        """The linear layers, by their paths in the block. Routers are not among them."""
        parts = {
            self.mixer.name: self.mixer.projections(hidden),
            "mlp": self.mlp.projections(hidden) if self.mlp else {},
            "routed.experts": self.experts.projections(hidden) if self.experts else {},
        }
        if width := self.input_width:
            parts["layer_input"] = {"gate": Projection(width, hidden), "projection": Projection(hidden, width)}
        return {f"{part}.{name}": each for part, found in parts.items() for name, each in found.items()}

    def parameters(self, hidden: int) -> int:
        """The number of its parameters, without the block's norms."""
        total = sum(
            each.weights + each.bias * each.experts * each.outputs for each in self.projections(hidden).values()
        )
        if experts := self.experts:
            joining = 4 * hidden + experts.count if experts.has_own_norms else hidden * bool(self.mlp)
            total += experts.count * (hidden + experts.bias) + joining
        return total + self.mixer.other_parameters(hidden) + hidden * bool(self.input_width) + self.has_scalar
