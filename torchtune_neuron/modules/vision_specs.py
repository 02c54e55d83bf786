"""The sizes and options of a vision tower and its projector, and what they cost.

A tile is cut into patches, and a square of `merge` x `merge` patches is a cell. Each cell becomes one token.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from torchtune_neuron.modules.mixer import FP32, AttendingSpec

Activation = Literal["silu", "gelu", "gelu_tanh"]
NormKind = Literal["layer", "rms"]
TileSizes = Iterable[tuple[int, int]]  # heights and widths, in pixels

PATCHES_AT_ONCE = 2048  # a frozen tower takes as many tiles as fit in this, and at least one


@dataclass(frozen=True, kw_only=True)
class PositionSpec:
    """A table of learned positions, which is added to the patches' embeddings.

    A `square` table has a row for each patch of a tile, and a `resized` one is stretched over the tile.
    The other two have a row for each column and for each row of patches: first all the columns', or in pairs.
    """

    kind: Literal["square", "resized", "columns, rows", "pairs"]
    side: int

    @property
    def rows(self) -> int:
        return self.side**2 if self.kind in ("square", "resized") else 2 * self.side


@dataclass(frozen=True, kw_only=True)
class GridRoPE:
    """RoPE over a patch's row and column, each of which turns half of a head's pairs.

    In `rows first`, both use the same frequencies. In `alternating`, they take a whole head's frequencies in turn.
    In `split`, each half of the head is rotated like a head of its own, the first by the column.
    """

    kind: Literal["rows first", "alternating", "split"]
    base: float


@dataclass(frozen=True, kw_only=True)
class TowerBlockSpec:
    """A pre-norm block in which a patch sees its whole tile, or its whole window."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int
    activation: Activation
    is_gated: bool = False
    bias: bool = False
    is_packed: bool = False  # q, k and v are stored as one matrix
    output_norms: bool = False
    head_norms: bool = False  # normalise each head's queries, keys and values, and leave the scores unscaled
    is_clamped: bool = False  # each linear layer clamps its input and its output to stored limits
    is_windowed: bool = False

    @property
    def qkv_widths(self) -> dict[str, int]:
        keys = self.num_kv_heads * self.head_dim
        return {"q_proj": self.num_heads * self.head_dim, "k_proj": keys, "v_proj": keys}

    def weights(self, width: int) -> int:
        """Returns the number of weights in the block's matrices."""
        attention = sum(self.qkv_widths.values()) + self.num_heads * self.head_dim
        return width * (attention + (3 if self.is_gated else 2) * self.mlp_width)

    def kept_numbers(self, width: int, *, rotates: bool) -> int:
        """Returns how many numbers backward needs for each patch, apart from the two copies of the residual stream."""
        queries, keys, values = self.qkv_widths.values()
        numbers = 2 * width + 2 * queries + keys + values + (4 if self.is_gated else 2) * self.mlp_width
        if rotates:
            numbers += queries + keys
        if self.head_norms:
            numbers += values
        if self.output_norms:
            numbers += 2 * width
        if self.is_clamped:
            numbers += 7 * width + 2 * queries + keys + values + 3 * self.mlp_width
        return numbers


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    width: int
    patch: int  # pixels along a patch's side
    merge: int  # patches along a cell's side
    blocks: tuple[TowerBlockSpec, ...]
    norm: NormKind
    norm_eps: float
    patch_bias: bool = False
    frames: int = 1  # the patches' embedding is made for this many frames of a video, and an image fills them all
    channels_last: bool = False  # a patch is flattened as (y, x, channel), not as (channel, y, x)
    centres_pixels: bool = False  # pixels come in [0, 1], and are moved to [-1, 1]
    patch_norms: bool = False  # normalise a patch before and after its embedding
    positions: PositionSpec | None = None
    rope: GridRoPE | None = None
    first_norm: bool = False
    last_norm: bool = False
    window: int = 0  # cells along the side of a windowed block's squares
    taps: tuple[int, ...] = ()  # the blocks whose outputs DeepStack also reads
    pools: bool = False  # a cell is the mean of its patches, not all of them side by side
    output_scale: float = 1.0
    standardises: bool = False  # a stored bias and scale apply to the output

    @property
    def patch_inputs(self) -> int:
        return 3 * self.frames * self.patch**2

    @property
    def cell_width(self) -> int:
        return self.width if self.pools else self.width * self.merge**2

    def patches(self, size: tuple[int, int]) -> int:
        return (size[0] // self.patch) * (size[1] // self.patch)


@dataclass(frozen=True, kw_only=True)
class ProjectorSpec:
    """A norm and up to three linear layers, which turn a cell into a feature."""

    width: int  # the decoder's hidden size
    norm: NormKind | Literal["weightless"] | None = None  # of each patch, or of their mean
    norm_eps: float = 1e-6
    norm_offset: float = 0.0
    merges_channels: bool = False  # first, a layer takes a cell, channel by channel, to the width of one patch
    mlp_width: int = 0  # if not 0, a layer of this width and an activation come before the last layer
    activation: Activation = "gelu"
    bias: bool = False
    is_transposed: bool = False  # the last matrix is stored as [inputs, outputs]

    def weights(self, tower: TowerSpec) -> int:
        merged = tower.width if self.merges_channels else tower.cell_width
        weights = tower.cell_width * merged if self.merges_channels else 0
        return weights + (self.mlp_width * (merged + self.width) if self.mlp_width else merged * self.width)


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A tower, its projector, and what their features mean to the decoder. FLOPs are those of the forward pass.

    Counts of parameters leave out norms and biases, which add about a thousandth.
    """

    tower: TowerSpec
    projector: ProjectorSpec
    rope_axes: tuple[int, ...] = ()  # under M-RoPE, which of a slot's three positions each frequency reads
    sees_ahead: Literal["all layers", "sliding layers"] | None = None  # where an image's slots all see each other
    slot_token: int | None = None  # the token whose per-layer input an image's slots take
    # Maps module paths to transformers' names. A `*` stands for the index of a block or of a projector.
    renames: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_3d(self) -> bool:
        return bool(self.rope_axes)

    def sees_ahead_in(self, attention: AttendingSpec) -> bool:
        return self.sees_ahead == "all layers" or (self.sees_ahead == "sliding layers" and bool(attention.window))

    @property
    def levels(self) -> int:
        """How many features each cell gives: one for the embedding, and one for each layer of DeepStack."""
        return 1 + len(self.tower.taps)

    @property
    def output_width(self) -> int:
        """The width of the tower's output for each token."""
        return self.levels * self.tower.cell_width

    @property
    def feature_width(self) -> int:
        """The width of the projector's output for each token."""
        return self.levels * self.projector.width

    @property
    def tower_parameters(self) -> int:
        tower = self.tower
        table = tower.positions.rows if tower.positions else 0
        return (tower.patch_inputs + table) * tower.width + sum(block.weights(tower.width) for block in tower.blocks)

    @property
    def projector_parameters(self) -> int:
        return self.levels * self.projector.weights(self.tower)

    def tower_flops(self, tile_sizes: TileSizes) -> float:
        tower, total = self.tower, 0.0
        for patches in map(tower.patches, tile_sizes):
            total += 2 * patches * tower.patch_inputs * tower.width
            for block in tower.blocks:
                keys = min(patches, (tower.window * tower.merge) ** 2) if block.is_windowed else patches
                total += patches * (2 * block.weights(tower.width) + 4 * keys * block.num_heads * block.head_dim)
        return total

    def projector_flops(self, tokens: int) -> float:
        return 2.0 * tokens * self.projector_parameters

    def tower_kept_bytes(self, tile_sizes: TileSizes, itemsize: int, *, recomputes: bool = False) -> float:
        """Returns what a trained tower saves for backward. With `recomputes`, one block's activations are counted."""
        tower = self.tower
        numbers = [
            2 * tower.width + block.kept_numbers(tower.width, rotates=tower.rope is not None) for block in tower.blocks
        ]
        in_blocks = len(numbers) * tower.width + max(numbers, default=0) if recomputes else sum(numbers)
        return itemsize * (tower.patch_inputs + tower.width + in_blocks) * sum(map(tower.patches, tile_sizes))

    def tower_working_bytes(self, tile_sizes: TileSizes, itemsize: int) -> float:
        """Returns the peak memory of a frozen tower while it encodes one image, including the image's pixels."""
        tower, sizes = self.tower, list(tile_sizes)
        counts = [tower.patches(size) for size in sizes]
        at_once = max([min(sum(counts), PATCHES_AT_ONCE), *counts])
        widest = max(((2 if block.is_gated else 1) * block.mlp_width for block in tower.blocks), default=0)
        numbers = (4 + len(tower.taps)) * tower.width + max(widest, 5 * tower.width)
        return itemsize * numbers * at_once + FP32 * 3 * sum(height * width for height, width in sizes)
