"""Token sequences, and the samples that group them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchtune_neuron.images import Image

_SHORTEST_RUN = 16


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """An image in a sequence."""

    image: Image
    at: np.ndarray  # the indices of the tokens that take its features, in order

    def shifted(self, by: int) -> "PlacedImage":
        return PlacedImage(self.image, self.at + by)


def images_before(images: Sequence[PlacedImage], end: int) -> tuple[PlacedImage, ...]:
    """Returns the images, or the parts of them, that lie in the first `end` tokens of their sequence."""
    return tuple(PlacedImage(each.image, each.at[each.at < end]) for each in images if each.at[0] < end)


def keys_of(tokens: np.ndarray | Sequence[int], images: Sequence[PlacedImage]) -> np.ndarray:
    """Returns the token ids, with a negative number that identifies an image in place of each of its feature tokens.

    Two images of one size have the same token ids. Their keys differ from the first feature on, so two sequences share
    either all of an image's features or none.
    """
    keys = np.array(tokens, np.int64)
    for each in images_before(images, len(keys)):
        digest = hashlib.sha256(each.image.key.encode()).digest()
        keys[each.at] = -1 - (int.from_bytes(digest[:8], "little") >> 1)
    return keys


@dataclass(frozen=True)
class TokenSequence:
    tokens: np.ndarray  # [length] ids
    weights: np.ndarray  # [length] each token's loss weight; 0 if it is not trained on, and always for the first
    rejected: bool = False  # the worse side of a preference pair, or an answer that is labelled bad
    values: Mapping[str, np.ndarray | float] = field(default_factory=dict)  # each a scalar, or one value per target
    images: tuple[PlacedImage, ...] = ()

    @cached_property
    def targets(self) -> np.ndarray:
        return np.flatnonzero(self.weights[1:]) + 1

    @cached_property
    def inputs(self) -> np.ndarray:
        """The tokens that need a slot.

        The last trained token and any after it predict nothing, so they are left out.
        """
        return np.asarray(self.tokens[: self.targets[-1] if len(self.targets) else 0], dtype=np.int32)

    @cached_property
    def keys(self) -> np.ndarray:
        """What `inputs` are compared by: two sequences share the slots of their common prefix of keys."""
        return keys_of(self.inputs, self.images)


class Exchange(NamedTuple):
    """A trained answer, and everything before it."""

    prompt: np.ndarray
    answer: np.ndarray
    images: tuple[PlacedImage, ...] = ()  # those of the prompt


@dataclass(frozen=True)
class Sample:
    """The unit that is never split between passes: a text, all sequences of a chat, or both sides of a pair."""

    sequences: list[TokenSequence]
    index: int = 0  # in its dataset
    values: Mapping[str, float] = field(default_factory=dict)

    def exchanges(self) -> list[Exchange]:
        """Returns an exchange for each trained answer that is not rejected. Plain text has no such answers."""
        found = []
        for sequence in (seq for seq in self.sequences if not seq.rejected and len(seq.targets)):
            for answer in np.split(sequence.targets, np.flatnonzero(np.diff(sequence.targets) > 1) + 1):
                if (start := answer[0]) > 1:
                    images = images_before(sequence.images, start)
                    found.append(Exchange(sequence.tokens[:start], sequence.tokens[start : answer[-1] + 1], images))
        return found

    def last_exchange(self) -> Exchange | None:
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
