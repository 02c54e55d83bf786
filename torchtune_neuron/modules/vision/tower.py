"""The vision tower. Every family's is this class with a different `TowerSpec`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.linear import local
from torchtune_neuron.modules.vision.block import TowerBlock
from torchtune_neuron.modules.vision.layers import VisionLinear, build_norm
from torchtune_neuron.modules.vision.patches import Patches, cut_into_patches, joined
from torchtune_neuron.modules.vision.positions import LearnedPositions, grid_rotation
from torchtune_neuron.modules.vision_specs import TowerSpec
from torchtune_neuron.utils.transfers import to_device


class Tower(nn.Module):
    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()

        def norm(is_present: bool, size: int = spec.width) -> nn.Module:
            return build_norm(spec.norm if is_present else None, size, spec.norm_eps)

        def constant() -> nn.Parameter | None:
            return nn.Parameter(torch.empty(spec.width), requires_grad=False) if spec.standardises else None

        self.spec = spec
        self.pixel_norm = norm(spec.patch_norms, spec.patch_inputs)
        self.patch_proj = VisionLinear(spec.patch_inputs, {"patch_proj": spec.width}, bias=spec.patch_bias)
        self.patch_norm = norm(spec.patch_norms)
        self.positions = LearnedPositions(spec.positions, spec.width) if spec.positions else None
        self.first_norm = norm(spec.first_norm)
        self.layers = nn.ModuleList(TowerBlock(spec, block) for block in spec.blocks)
        self.last_norm = norm(spec.last_norm)
        self.std_bias, self.std_scale = constant(), constant()

    @property
    def device(self) -> torch.device:
        return self.patch_proj.weight.device

    def forward(self, tiles: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Returns a row for each cell of each tile: the last block's output, followed by those that DeepStack reads.

        `tiles` are each [3, height, width], on the host. Layers compute in `dtype`. The residual stream is fp32,
        unless both the weights and the layers are bf16.
        """
        spec, patches = self.spec, cut_into_patches(tiles, self.spec)
        x, rotation = self._embedded(patches, dtype), None
        if spec.rope:
            places = to_device(joined([grid.places for grid in patches.grids]), self.device)
            rotation = grid_rotation(spec.rope, spec.blocks[0].head_dim, places, dtype)
        tapped = []
        for index, (block, own) in enumerate(zip(self.layers, spec.blocks, strict=True)):
            x = block(x, rotation, patches.windows if own.is_windowed else patches.tiles, dtype)
            if index in spec.taps:
                tapped.append(x)
        cells = joined([self._cells(level).to(dtype) for level in (self.last_norm(x), *tapped)], 1)
        return cells if patches.reading_order is None else cells[to_device(patches.reading_order, self.device)]

    def _embedded(self, patches: Patches, dtype: torch.dtype) -> Tensor:
        x = self.patch_proj(self.pixel_norm(to_device(patches.pixels, self.device), dtype))
        x = self.patch_norm(x if dtype == self.patch_proj.weight.dtype == torch.bfloat16 else x.float())
        return self.first_norm(x + self.positions(patches.grids).to(x.dtype) if self.positions else x)

    def _cells(self, x: Tensor) -> Tensor:
        cells = x.unflatten(0, (-1, self.spec.merge**2))
        if not self.spec.pools:
            return cells.flatten(1)
        means = cells.mean(1, dtype=torch.float32) * self.spec.output_scale
        return means if self.std_bias is None else (means - local(self.std_bias)) * local(self.std_scale)
