"""What tells a tower where each patch lies: a learned table, RoPE in two dimensions, or both."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.linear import local, random_matrix
from torchtune_neuron.modules.rope import RoPE, Rotation
from torchtune_neuron.modules.vision.patches import Grid, joined
from torchtune_neuron.modules.vision_specs import GridRoPE, PositionSpec
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.transfers import to_device


class LearnedPositions(nn.Module):
    def __init__(self, spec: PositionSpec, width: int) -> None:
        super().__init__()
        self.spec, self.weight = spec, random_matrix(spec.rows, width, 0.02)

    def forward(self, grids: Sequence[Grid]) -> Tensor:
        """Returns what to add to each patch's embedding, [patches, width]."""
        return joined([self._of_tile(local(self.weight), grid) for grid in grids])

    def _of_tile(self, table: Tensor, grid: Grid) -> Tensor:
        kind, side, look_up = self.spec.kind, self.spec.side, nn.functional.embedding
        row, column = to_device(grid.places, table.device).unbind(1)
        if kind == "resized":
            down, across = (to_device(_stretch(side, size), table.device) for size in (grid.rows, grid.columns))
            resized = across @ (down @ table.float().view(side, -1)).view(grid.rows, side, -1)
            return look_up(row * grid.columns + column, resized.flatten(0, 1))
        if max(grid.rows, grid.columns) > side:
            raise UserError(
                f"The model's processor makes a tile of {grid.rows} x {grid.columns} patches, but its vision tower has "
                f"positions for only {side} along a side. Restore the base model's processor settings."
            )
        if kind == "square":
            return look_up(row * side + column, table)
        if kind == "pairs":
            return look_up(2 * column, table) + look_up(2 * row + 1, table)
        return look_up(column, table) + look_up(side + row, table)


def grid_rotation(rope: GridRoPE, head_dim: int, places: Tensor, dtype: torch.dtype) -> Rotation:
    """Returns the rotation of patches at `places`, for heads that are viewed as [patches, heads, parts, width]."""
    plain = RoPE(dim=head_dim if rope.kind == "alternating" else head_dim // 2, base=rope.base)
    frequencies = plain.frequencies().view(-1, 2).T if rope.kind == "alternating" else plain.frequencies()
    angles = places[:, None, :, None].float() * to_device(frequencies, places.device)  # of the row, and of the column
    return plain.turning_by(angles.flip(2) if rope.kind == "split" else angles.flatten(2)[:, :, None], dtype)


def _stretch(side: int, size: int) -> Tensor:
    """Returns the matrix, [size, side], that interpolates linearly and keeps both ends in place."""
    wanted, given = torch.linspace(0, side - 1, size, device="cpu"), torch.arange(side, device="cpu")
    return (1 - (wanted[:, None] - given).abs()).clamp(min=0)
