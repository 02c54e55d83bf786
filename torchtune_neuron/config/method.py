"""What the library must know of a training method to read its data and plan it. The loss stays in the recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class FrozenModel(NamedTuple):
    """A model that runs beside the trained one, by the config's dotted keys for it."""

    name_key: str
    revision_key: str


class Generation(NamedTuple):
    """What a method samples for each prompt."""

    group_size: int
    max_new_tokens: int


@dataclass(frozen=True, kw_only=True)
class Method:
    rows: Literal["chats", "pairs", "pairs with prompts", "scored pairs", "labelled", "prompts"]
    default_lr: Mapping[str, float]  # for "full", "lora" and "scratch"
    lr_follows_width: bool = False  # `default_lr` is then that of a model as wide as Llama 3 8B
    frozen_models: Mapping[str, FrozenModel] = field(default_factory=dict)
    reference: str | None = None  # other weights that pass through the trained model
    reference_forwards: int = 0  # over each sample: once in the run, or at every step if it samples or keeps weights
    allows_dropout: bool = True
    generation: Generation | None = None
    updates_per_step: int = 1
    keeps_starting_weights: bool = False  # on the host, as a reference for samples that are made during the run
