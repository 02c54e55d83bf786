"""The table of output heads, and how to find one by name, from a config.json or from an adapter's config."""

from typing import Any

from torchtune_neuron.models.score_head import CLASSIFIER, ScoreHead
from torchtune_neuron.modules.head import Head, TokenHead
from torchtune_neuron.utils.errors import UserError

HEADS: dict[str, type[Head]] = {
    TokenHead.name: TokenHead,
    ScoreHead.name: ScoreHead,
}


def head_named(name: str) -> Head:
    if name not in HEADS:
        raise UserError(f"There is no kind of head called '{name}'. Choose from: {', '.join(HEADS)}.")
    return HEADS[name]()


def head_of_config(config: dict[str, Any], origin: str) -> Head:
    for kind in HEADS.values():
        if head := kind.of_config(config):
            return head
    if CLASSIFIER in str(config.get("architectures")):
        raise UserError(f"{origin}: classifiers with several labels are not supported, only reward models (one label).")
    return TokenHead()


def head_of_adapter(config: dict[str, Any]) -> Head | None:
    """Returns the head that matches an adapter_config.json's task, or None if no known head does."""
    return next(filter(None, (kind.of_adapter(config) for kind in HEADS.values())), None)
