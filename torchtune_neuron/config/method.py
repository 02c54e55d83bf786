"""Describes a training method, so that the library can read its data and plan it. The loss stays in the recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torchtune_neuron.config.row_kinds import ROW_KINDS, RowKind, Rows
from torchtune_neuron.utils.errors import UserError, suggest


class FrozenModel(NamedTuple):
    """A model that runs beside the trained one. The fields are the dotted config keys of its name and revision."""

    name_key: str
    revision_key: str


class Generation(NamedTuple):
    """What a method samples for each prompt."""

    group_size: int
    max_new_tokens: int
    added_prompt_tokens: int = 0  # the most that the run may add to a prompt before it samples


class Agent(NamedTuple):
    """The names of the code that a model may call while it samples."""

    tools: tuple[str, ...]
    # Each environment, after the value of a row's `environment` column that chooses it. None chooses it for all rows.
    environments: tuple[tuple[str | None, str], ...]


@dataclass(frozen=True, kw_only=True)
class Method:
    rows: Rows
    head: str = "tokens"  # the name of the trained model's head: "tokens", or "score" for a reward model
    default_lr: Mapping[str, float]  # for "full", "lora" and "scratch"
    lr_follows_width: bool = False  # if so, `default_lr` is for Llama 3 8B's hidden size, and rises for smaller ones
    frozen_models: Mapping[str, FrozenModel] = field(default_factory=dict)
    logit_copies: int = 7  # with a frozen model: how many fp32 tensors the size of a chunk's logits the loss holds
    reward_models: tuple[str, ...] = ()  # each is loaded whole, on a device that also trains
    reference: str | None = None  # a model whose weights are loaded into the trained one for reference forwards
    # Extra forwards over each sample. They run once per run, or at every step if `generation` or
    # `keeps_starting_weights` is set.
    reference_forwards: int = 0
    allows_dropout: bool = True
    generation: Generation | None = None
    agent: Agent | None = None
    updates_per_step: int = 1
    keeps_starting_weights: bool = False  # in host memory, as the reference for samples that are made during the run

    def __post_init__(self) -> None:
        if self.rows not in ROW_KINDS:
            raise UserError(f"Method.rows cannot be '{self.rows}'. {suggest(self.rows, ROW_KINDS)}")
        if self.rows == "scored pairs" and self.head == "tokens":
            raise UserError(
                "Method.rows='scored pairs' needs an output head that returns a score. Set Method.head='score'."
            )

    @property
    def row_kind(self) -> RowKind:
        return ROW_KINDS[self.rows]
