"""The values of `Method.rows`, which say how a method reads a dataset's rows. Each has an encoder in data/encoding/."""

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
    trains_prompts: bool = False  # the prompt of the chosen answer is trained on too
    is_labelled: bool = False  # each chat's last answer is labelled good or bad
    only_prompts: bool = False  # a row needs no answer, and any last answer is cut off
    for_rewards: bool = False  # the other columns go to reward functions
    hides_context: bool = False  # a `context` or `input` column is kept out of the prompt, unless it is mapped
    has_placeholders: bool = False  # each sequence ends with a dummy target, which marks the slot whose output is read
    has_more_than_tokens: bool = False  # the loss also depends on labels, margins or other columns
    can_stream: bool = True


_KINDS = (
    RowKind("chats", drops_rejected=True),  # supervised training, which also takes plain text and token ids
    RowKind("chats or pairs"),  # a chat stays a chat, and a pair stays a pair
    RowKind("pairs", needs_pairs=True),  # DPO
    RowKind("pairs with prompts", needs_pairs=True, trains_prompts=True),  # ORPO
    RowKind("scored pairs", needs_pairs=True, has_placeholders=True, has_more_than_tokens=True),  # reward models
    RowKind("labelled", is_labelled=True, has_more_than_tokens=True),  # KTO
    RowKind(  # GRPO
        "prompts",
        only_prompts=True,
        for_rewards=True,
        hides_context=True,
        has_placeholders=True,
        has_more_than_tokens=True,
        can_stream=False,
    ),
    # Prompts, formatted as in supervised training.
    RowKind("questions", only_prompts=True, has_placeholders=True, can_stream=False),
)
ROW_KINDS: dict[str, RowKind] = {kind.name: kind for kind in _KINDS}
