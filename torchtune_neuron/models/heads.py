"""The kinds of head, found by name, by a config.json or by an adapter's config."""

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
        raise UserError(f"There is no kind of head called '{name}'. These exist: {', '.join(HEADS)}.")
    return HEADS[name]()


def head_of_config(config: dict[str, Any], origin: str) -> Head:
    for kind in HEADS.values():
        if head := kind.of_config(config):
            return head
    if CLASSIFIER in str(config.get("architectures")):
        raise UserError(f"{origin}: a classifier with several labels is not supported, only a reward model with one.")
    return TokenHead()


def head_of_adapter(config: dict[str, Any]) -> Head | None:
    """The head that an adapter_config.json names by its task. None if it names none that is known."""
    return next(filter(None, (kind.of_adapter(config) for kind in HEADS.values())), None)
