"""What every check is given."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Visit:
    folder: Path  # the check's own
    shared: Path  # lasts until `scripts/gpu` ends
    is_small: bool  # on a simulated GPU, every model is tiny
    figures: dict[str, float] = field(default_factory=dict)  # for the report, even if the check then fails


class Skipped(Exception):
    """The check needs something that this machine lacks."""
