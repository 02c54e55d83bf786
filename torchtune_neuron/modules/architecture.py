"""The sizes and switches that tell one model from another."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from torchtune_neuron.modules.head import Head, TokenHead
from torchtune_neuron.modules.layer_specs import AttentionSpec, LayerSpec, MLPSpec, Projection
from torchtune_neuron.modules.rope import RoPE

EXPERTS_TARGET = "experts"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's sizes and switches. Its layers are alike but for their windows, unless `own_layers` lists them."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each layer; None sees the whole past
    rope: RoPE
    window_rope: RoPE | None = None  # where layers with a window have their own
    norm_eps: float
    tied: bool  # it has no `lm_head` weight: the embedding serves, or the head writes no text
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False  # attention and MLP are normalised on the way out too
    norm_offset: float = 0.0  # added to every norm's weight
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # 1 / sqrt(head_dim)
    attention_cap: float | None = None
    logit_cap: float | None = None

    own_layers: tuple[LayerSpec, ...] = ()
    input_norms: bool = True
    output_norm_eps: float | None = None  # `norm_eps`
    final_norm_offset: float | None = None  # `norm_offset`
    normalises_embedding: bool = False
    residual_scale: float = 1.0  # of what each half adds to the stream
    logit_scale: float = 1.0
    head: Head = field(default_factory=TokenHead)
    input_vocab_size: int = 0  # rows of the table of per-layer inputs

    # These do not change what a given set of weights computes.
    max_seq_len: int = field(compare=False)
    init_std: float = field(default=0.02, compare=False)
    context_is_limit: bool = field(default=False, compare=False)  # past `max_seq_len` its RoPE would change
    # Stored names for paths in a block or the model, where they are not Llama's.
    renames: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    hf_config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def with_vocabulary(self, size: int) -> "Architecture":
        inputs = self.input_vocab_size and max(size, self.input_vocab_size)
        changes = {"vocab_size": size} | ({"vocab_size_per_layer_input": inputs} if inputs else {})
        return replace(self, vocab_size=size, input_vocab_size=inputs, hf_config=self.hf_config | changes)

    def with_head(self, head: Head) -> "Architecture":
        if head == self.head:
            return self
        renames = self.renames | {"score": head.layer} if head.layer else self.renames
        return replace(self, head=head, tied=True, logit_cap=None, logit_scale=1.0, renames=renames)

    @property
    def has_score(self) -> bool:
        return not self.head.writes_text

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        mlp = MLPSpec(width=self.intermediate_size, bias=self.mlp_bias)
        return self.own_layers or tuple(LayerSpec(mixer=self.attention(window), mlp=mlp) for window in self.windows)

    def attention(self, window: int | None = None, **changes: Any) -> AttentionSpec:
        """The attention that the fields above describe."""
        spec = AttentionSpec(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            rope=(window and self.window_rope) or self.rope,
            window=window,
            scale=self.attention_scale,
            cap=self.attention_cap,
            qkv_bias=self.qkv_bias,
            output_bias=self.output_bias,
            qk_norm="each head" if self.qk_norm else None,
        )
        return replace(spec, **changes)

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def is_recurrent(self) -> bool:
        """Whether some layer reads its past through a state, and not through attention."""
        return len(self.attentions) < self.num_layers

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @cached_property
    def selecting_layer(self) -> int | None:
        """The layer after whose mixer only the targets' slots matter. Routers are balanced over every slot."""
        borrowers = sum(each.kv_source is not None for each in self.attentions)
        return None if self.has_experts else self.num_layers - 1 - borrowers

    @property
    def splits_by_heads(self) -> bool:
        """Whether tensor parallelism can cut every layer by its heads and by its MLP's columns."""
        return not (
            self.is_recurrent or self.has_experts or not self.head.writes_text or self.input_vocab_size
        ) and not any(
            (each.num_kv_heads, each.head_dim, each.kv_source) != (self.num_kv_heads, self.head_dim, None)
            or each.is_packed
            or each.qk_norm == "all heads"
            for each in self.attentions
        )

    def runs_on_targets_only(self, layer: LayerSpec) -> bool:
        """Whether a layer lies after the selecting one."""
        return layer.kv_source is not None and self.selecting_layer is not None

    def target_of(self, path: str) -> str:
        """The name by which `lora.targets` selects the linear layer at a path in a block."""
        return EXPERTS_TARGET if ".experts." in path else self.renames.get(path, path).rpartition(".")[2]

    @cached_property
    def linear_layers(self) -> list[tuple[str, Projection]]:
        """Every linear layer of every block, each with its name in `lora.targets`."""
        found = (each for layer in self.layers for each in layer.projections(self.hidden_size).items())
        return [(self.target_of(path), projection) for path, projection in found]

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each kind of linear layer, in the last block that has it."""
        return {name: (each.outputs, each.inputs) for name, each in self.linear_layers}

    @cached_property
    def block_parameters(self) -> int:
        """The number of weights in the largest block's matrices. Norms and biases add less than a thousandth."""
        hidden = self.hidden_size
        return max(sum(each.weights for each in layer.projections(hidden).values()) for layer in set(self.layers))

    @property
    def input_parameters(self) -> int:
        """The number of parameters that make the per-layer inputs."""
        width = self.layers[0].input_width
        return (self.input_vocab_size + self.hidden_size) * self.num_layers * width + width

    @cached_property
    def parameters(self) -> int:
        norms = 2 * (self.input_norms + self.output_norms) * self.hidden_size
        blocks = sum(layer.parameters(self.hidden_size) + norms for layer in self.layers)
        rows = self.vocab_size if self.tied else 2 * self.vocab_size
        if self.head.layer:
            rows += self.head.outputs(self.vocab_size)
        return blocks + (rows + 1) * self.hidden_size + self.input_parameters  # one more row for the final norm
