"""Token sequences, and the samples that group them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

_SHORTEST_RUN = 16


@dataclass(frozen=True)
class TokenSequence:
    tokens: np.ndarray  # [length] ids
    weights: np.ndarray  # [length] each token's loss weight; 0 if it is not trained on, and always for the first
    rejected: bool = False  # the worse side of a preference pair, or an answer that is labelled bad
    values: Mapping[str, np.ndarray | float] = field(default_factory=dict)  # each a scalar, or one value per target

    @cached_property
    def targets(self) -> np.ndarray:
        return np.flatnonzero(self.weights[1:]) + 1

    @cached_property
    def inputs(self) -> np.ndarray:
        """The tokens that need a slot.

        The last trained token and any after it predict nothing, so they are left out.
        """
        return np.asarray(self.tokens[: self.targets[-1] if len(self.targets) else 0], dtype=np.int32)


@dataclass(frozen=True)
class Sample:
    """The unit that is never split between passes: a text, all sequences of a chat, or both sides of a pair."""

    sequences: list[TokenSequence]
    index: int = 0  # in its dataset
    values: Mapping[str, float] = field(default_factory=dict)

    def exchanges(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the prompt tokens and the answer tokens of each trained answer that is not rejected.

        Plain text has no such answers.
        """
        found = []
        for sequence in (seq for seq in self.sequences if not seq.rejected and len(seq.targets)):
            for answer in np.split(sequence.targets, np.flatnonzero(np.diff(sequence.targets) > 1) + 1):
                if answer[0] > 1:
                    found.append((sequence.tokens[: answer[0]], sequence.tokens[answer[0] : answer[-1] + 1]))
        return found

    def last_exchange(self) -> tuple[np.ndarray, np.ndarray] | None:
        return next(reversed(self.exchanges()), None)


def before_padding(ids: list[int], padding: int | None) -> list[int]:
    """Trims a chat to the token that a reward model scores: as in transformers, the last one that is not `padding`."""
    end = len(ids)
    while end > 1 and ids[end - 1] == padding:
        end -= 1
    return ids[:end]


def shared_lengths(inputs: Sequence[np.ndarray], most_runs: int | None = None) -> list[int]:
    """For sorted sequences, returns how many leading tokens each one shares with the sequence before it.

    A sequence's slots form runs of consecutive slots, and each branch starts a new run. If a sequence would have more
    than `most_runs`, it shares fewer tokens and repeats the end of the prefix. It also repeats a short run, because
    sharing that saves little and uses up a run that a deeper branch may need.
    """
    lengths, starts = [], [0]  # the depth at which each run of the last sequence starts
    for previous, current in pairwise([np.zeros(0, np.int32), *inputs]):
        shared = shared_length(previous, current)
        if most_runs and shared < len(previous):
            starts = [start for start in starts if start < shared]
            while starts and (len(starts) >= most_runs or shared - starts[-1] < _SHORTEST_RUN):
                shared = starts.pop()
            starts.append(shared)
        lengths.append(shared)
    return lengths


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
