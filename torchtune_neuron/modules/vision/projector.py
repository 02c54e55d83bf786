"""The projector, which turns each row of a tower's output into features of the decoder's width."""

from torch import Tensor, nn

from torchtune_neuron.modules.mlp import ACTIVATIONS
from torchtune_neuron.modules.vision.layers import TransposedLinear, VisionLinear, build_norm
from torchtune_neuron.modules.vision.patches import joined
from torchtune_neuron.modules.vision_specs import VisionSpec


class Projector(nn.Module):
    def __init__(self, spec: VisionSpec) -> None:
        super().__init__()
        self.cell_width = spec.tower.cell_width
        self.main = CellProjector(spec, spec.tower.width)
        self.deep = nn.ModuleList(CellProjector(spec, self.cell_width) for _ in spec.tower.taps)

    def forward(self, outputs: Tensor) -> Tensor:
        """Maps [tokens, `output_width`] to [tokens, `feature_width`]: the embedding, and then DeepStack's features."""
        levels = zip((self.main, *self.deep), outputs.split(self.cell_width, 1), strict=True)
        return joined([project(cells) for project, cells in levels], 1)


class CellProjector(nn.Module):
    def __init__(self, vision: VisionSpec, norm_width: int) -> None:
        """The norm covers `norm_width` numbers at a time: a patch, or a whole cell."""
        super().__init__()
        spec, width = vision.projector, vision.tower.cell_width
        self.norm_width, self.norm = norm_width, build_norm(spec.norm, norm_width, spec.norm_eps, spec.norm_offset)
        self.merge_proj = self.up_proj = None
        if spec.merges_channels:
            self.merge_proj, width = VisionLinear(width, {"merge_proj": norm_width}, bias=False), norm_width
        if spec.mlp_width:
            self.up_proj, width = VisionLinear(width, {"up_proj": spec.mlp_width}, bias=spec.bias), spec.mlp_width
        self.activation = ACTIVATIONS[spec.activation]()
        self.out_proj: nn.Module = (
            TransposedLinear(width, spec.width)
            if spec.is_transposed
            else VisionLinear(width, {"out_proj": spec.width}, bias=spec.bias)
        )

    def forward(self, cells: Tensor) -> Tensor:
        x = self.norm(cells.unflatten(1, (cells.shape[1] // self.norm_width, self.norm_width)))
        x = self.merge_proj(x.mT.flatten(1)) if self.merge_proj else x.flatten(1)
        return self.out_proj(self.activation(self.up_proj(x)) if self.up_proj else x)
