"""Which weights `freeze` and `optimizer.groups` select, by shell-style patterns over Hugging Face's names."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.checkpoint.weight_map import WeightMap
from torchtune_neuron.config import Config
from torchtune_neuron.config.schema import GroupSection, as_list, built_in_value, optimizer_groups, vision_of
from torchtune_neuron.models.names import EMBEDDING, HEAD, PEFT_PREFIX, TRAINED_ROWS
from torchtune_neuron.modules.lora import LoRASpec, apply_lora
from torchtune_neuron.utils.errors import UserError


class Frozen(NamedTuple):
    """What `freeze` takes out of training, for the planner."""

    parameters: int = 0
    embedding: bool = False
    head: bool = False
    first_layers: int = 0  # how many leading layers the backward pass does not reach


@dataclass(frozen=True)
class Selection:
    freeze: tuple[str, ...] = ()
    groups: tuple[GroupSection, ...] = ()
    frozen: Frozen = Frozen()  # noqa: RUF009

    @classmethod
    def of(cls, config: Config, base: ModelSource, lora_spec: LoRASpec | None) -> "Selection":
        """Reads a config's patterns, and refuses one that matches nothing."""
        asked = cls(tuple(as_list(built_in_value(config, "freeze"))), tuple(optimizer_groups(config)))
        if not (asked.freeze or asked.groups):
            return asked
        model = base.build()
        if lora_spec:
            apply_lora(model, lora_spec)
        weight_map = WeightMap(model)
        shapes, in_vision = weight_map.shapes, _stored_under(weight_map, "vision.")
        trainable = [
            name
            for name in shapes
            if name.startswith((PEFT_PREFIX, *base.architecture.head.stored_names)) or not lora_spec
        ]
        if not vision_of(config).train_tower:
            frozen_anyway = in_vision if lora_spec else _stored_under(weight_map, "vision.tower.")
            trainable = [name for name in trainable if name not in frozen_anyway]
        trained = [name for name in trainable if not asked.is_frozen(name)]
        rows = [name.replace("weight", TRAINED_ROWS) for name in (EMBEDDING, HEAD) if lora_spec and name in shapes]
        for pattern in asked.freeze:
            _require_match(pattern, [*base.shapes, *trainable], "freeze", "parameter")
        if not trained:
            raise UserError("freeze leaves no parameter to train.")
        for pattern in (pattern for group in asked.groups for pattern in as_list(group.match)):
            _require_match(pattern, trained + rows, "optimizer.groups", "trained parameter")
        layers = [int(match[1]) for name in trained if (match := re.search(r"\.layers\.(\d+)\.", name))]
        frozen = Frozen(
            parameters=sum(math.prod(shapes[name]) for name in set(trainable).difference(trained)),
            embedding=EMBEDDING not in trained,
            head=(HEAD if HEAD in shapes else EMBEDDING) not in trained,
            first_layers=0
            if {EMBEDDING, *in_vision} & set(trained)
            else min(layers, default=base.architecture.num_layers),
        )
        return cls(asked.freeze, asked.groups, frozen)

    def is_frozen(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self.freeze)

    def group(self, name: str) -> GroupSection | None:
        """Returns the first group that matches a stored tensor's name."""
        for group in self.groups:
            if any(_matches(name, pattern) for pattern in as_list(group.match)):
                return group
        return None

    def treats_alike(self, names: Iterable[str]) -> bool:
        """Whether these stored tensors are frozen or grouped alike, so that they can be fused into one parameter."""
        first, *others = (self.is_frozen(name) or self.group(name) for name in names)
        return all(other == first for other in others)


def _stored_under(weight_map: WeightMap, prefix: str) -> set[str]:
    """Returns the stored names of the parameters whose own names start with `prefix`."""
    return {piece.name for name, pieces in weight_map.pieces.items() if name.startswith(prefix) for piece in pieces}


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name.removeprefix(PEFT_PREFIX), pattern.removeprefix(PEFT_PREFIX))


def _require_match(pattern: str, names: list[str], key: str, what: str) -> None:
    if not any(_matches(name, pattern) for name in names):
        if "lm_head" in pattern and EMBEDDING in names and HEAD not in names:
            hint = f"This model's head is tied to {EMBEDDING}."
        else:
            example = next((name for name in names if ".layers." in name), names[0]).removeprefix(PEFT_PREFIX)
            hint = f"A pattern must match a whole name, such as {example}. Use * for any part of it."
        raise UserError(f"{key}: '{pattern}' matches no {what}. {hint}")
