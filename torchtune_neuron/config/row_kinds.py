"""The values of `Method.rows`: what a method makes of a dataset's rows. data/encoding/ has an encoder for each."""

from dataclasses import dataclass
from typing import Literal

Rows = Literal[
    "chats", "chats or pairs", "pairs", "pairs with prompts", "scored pairs", "labelled", "prompts", "questions"
]


@dataclass(frozen=True)
class RowKind:
    name: Rows
    needs_pairs: bool = False  # every row must have a chosen and a rejected answer
    drops_rejected: bool = False  # of a pair, only the chosen answer is kept
    trains_prompts: bool = False  # the prompt of the chosen answer has targets too
    is_labelled: bool = False  # each chat's last answer is good or bad
    only_prompts: bool = False  # a row needs no answer, and is cut before the one it has
    for_rewards: bool = False  # the other columns go to reward functions, and not into the prompt
    has_placeholders: bool = False  # each sequence's last token only marks the slot to read
    has_more_than_tokens: bool = False  # labels, margins or columns decide the loss too
    can_stream: bool = True


_KINDS = (
    RowKind("chats", drops_rejected=True),  # supervised training, of plain text and token ids too
    RowKind("chats or pairs"),  # each row as it is
    RowKind("pairs", needs_pairs=True),  # DPO
    RowKind("pairs with prompts", needs_pairs=True, trains_prompts=True),  # ORPO
    RowKind("scored pairs", needs_pairs=True, has_placeholders=True, has_more_than_tokens=True),  # reward models
    RowKind("labelled", is_labelled=True, has_more_than_tokens=True),  # KTO
    RowKind(  # GRPO
        "prompts",
        only_prompts=True,
        for_rewards=True,
        has_placeholders=True,
        has_more_than_tokens=True,
        can_stream=False,
    ),
    RowKind("questions", only_prompts=True, has_placeholders=True),  # prompts as supervised training writes them
)
ROW_KINDS: dict[str, RowKind] = {kind.name: kind for kind in _KINDS}
