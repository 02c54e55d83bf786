"""How a parameter in memory maps to tensors in a checkpoint.

A spec lists which rows go where. Loading and saving use the same list in opposite directions, so each is the inverse of
the other. A module declares its specs in a `weight_specs()` method, keyed by the names of its own parameters.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Piece(NamedTuple):
    """Maps `rows` rows of a parameter, starting at `row`, to the stored tensor `name`, starting at `stored_row`."""

    name: str  # relative to the declaring module's parent or, with a leading dot, to the module itself
    row: int
    stored_row: int
    rows: int


class WeightSpec(Protocol):
    def pieces(self, rows: int) -> list[Piece]:
        """Returns the pieces of a parameter with `rows` rows.

        Rows that no piece covers are padding: they load as zeros and are not saved.
        """


@dataclass(frozen=True)
class Renamed:
    name: str
    padding: int = 0  # rows at the end

    def pieces(self, rows: int) -> list[Piece]:
        return [Piece(self.name, 0, 0, rows - self.padding)]


@dataclass(frozen=True)
class Fused:
    """Several stored tensors stacked by rows.

    With `groups`, they are interleaved, so that each group has an equal shard of every tensor.
    """

    parts: dict[str, int]  # name -> rows
    groups: int = 1

    def pieces(self, rows: int) -> list[Piece]:
        pieces, row = [], 0
        for group in range(self.groups):
            for name, total in self.parts.items():
                count = total // self.groups
                pieces.append(Piece(name, row, group * count, count))
                row += count
        return pieces
