"""The caches of one batch, and which sequence is in which of their rows.

Running sequences fill the first rows. After them come finished sequences whose cache is kept to be continued.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.forest.media import rope_shift
from torchtune_neuron.generation.request import Request, SamplingModel
from torchtune_neuron.modules.attention.cached import RowIndex
from torchtune_neuron.modules.attention.kv_cache import KVCache
from torchtune_neuron.modules.cache_size import MOST_STEPS_AHEAD, CacheShape
from torchtune_neuron.modules.recurrent.cached import States
from torchtune_neuron.utils import transfers

LENGTH_MULTIPLE = 16  # lengths are rounded up, since a matmul library generates code for every new shape
_FEWEST_FIXED_ROWS = 64  # a GPU runs fewer no faster


@dataclass(eq=False)
class Group:
    """A prompt, which is cached once for all of its completions."""

    prompt: np.ndarray  # its keys
    rope_shift: int  # what the prompt's images add to the RoPE position of every later token


@dataclass(eq=False)
class CachedSequence:
    """One completion. A request that continues it takes it over, and it stays in the same group and cell."""

    group: Group
    cell: int  # its index within the group
    name: tuple[int, int]  # the request's id, and the member of that request
    request: Request
    tokens: list[int] = field(default_factory=list)  # after the group's prompt
    cached: int = 0  # how many of `tokens` are in the cache. The last token never is.
    drawn: int = 0  # how many of `tokens` were generated for the current request
    state: Literal["running", "kept", "gone"] = "running"

    @property
    def seed(self) -> int:
        return self.request.seeds[self.name[1]]

    @property
    def unread(self) -> int:
        """How many prompt tokens must still be added to the cache before this sequence can generate."""
        return len(self.tokens) - 1 - self.cached

    def can_continue_as(self, request: Request) -> bool:
        """Whether the request's prompt starts with what is cached, and goes on with text alone.

        Only a prefill can take an image, whose tokens may have to see each other.
        """
        known, keys = np.concatenate([self.group.prompt, np.array(self.tokens[:-1], np.int64)]), request.prompt_keys
        has_new_image = any(each.at[-1] >= len(self.group.prompt) for each in request.images)
        return len(keys) > len(known) and not has_new_image and np.array_equal(keys[: len(known)], known)


class Rows(NamedTuple):
    """What a decoding step needs to know about each row. On the device, these are the lines of one table."""

    cell: Any  # as in `RowIndex.cell_of`
    common: Any  # the length of the common prefix
    prompt: Any  # the length of the rest of the prompt
    cached: Any  # for a sequence that has ended, steps write after these tokens, where they do no harm
    token: Any  # the latest, which is not in the cache yet
    drawn: Any
    limit: Any  # 0 once the sequence has stopped
    seed: Any
    rope_shift: Any  # as in `Group`


def rounded_up(length: int) -> int:
    return int(length + -length % LENGTH_MULTIPLE)


class BatchCache:
    """The KV cache and the recurrent states of a batch. `sequences[i]` is in row `i` of both."""

    def __init__(self, model: SamplingModel, shape: CacheShape) -> None:
        self.shape, self._device = shape, model.backend.device
        self._has_3d_rope = bool((vision := model.model.architecture.vision) and vision.is_3d)
        self.burst = min(model.backend.tokens_between_waits, MOST_STEPS_AHEAD)  # steps between two waits for the device
        self.has_fixed_shapes = self.burst > 1  # the shapes of a step then do not depend on the rows' lengths
        like = torch.empty(0, dtype=model.model.layer_dtype, device=self._device)
        self.kv = KVCache(model.model.architecture, like, self._allocated(LENGTH_MULTIPLE))
        self.states: States = {}
        self.groups: list[Group] = []
        self.sequences: list[CachedSequence] = []

    @property
    def is_running(self) -> bool:
        return any(sequence.state == "running" for sequence in self.sequences)

    def shape_in_use(self) -> CacheShape:
        """Returns the shape with the shortest lengths that let every sequence reach its limit."""
        prompt = max((len(group.prompt) - self.shape.common for group in self.groups), default=0)
        final_lengths = (len(sequence.tokens) - sequence.drawn + sequence.request.limit for sequence in self.sequences)
        return self.shape._replace(prompt=prompt, own=max(final_lengths, default=0))

    def resize(self, shape: CacheShape) -> None:
        """Changes to a shape that fits the current groups. The common prefix may get shorter, but not longer."""
        old, self.shape = self.shape, shape
        if shape.common < old.common:
            lengths = np.array([len(group.prompt) - old.common for group in self.groups], np.int64)
            self.kv.shorten_common(shape.common, self.on_device(lengths))
        self.kv.resize(self._allocated(self.kv.shape.own))
        if shape.rows != old.rows:
            for layer, states in self.states.items():
                self.states[layer] = states.new_zeros(shape.rows, *states.shape[1:])
                self.states[layer][: len(self.sequences)] = states[: len(self.sequences)]

    def reserve(self, own: int) -> None:
        """Makes room in every row for this many tokens after the prompt."""
        if own > (current := self.kv.shape.own):
            self.kv.resize(self._allocated(max(2 * current, rounded_up(own))))

    def add(self, id: int, request: Request) -> list[CachedSequence]:
        """Appends a group for a request, and returns its sequences."""
        self.groups.append(group := Group(request.prompt_keys, rope_shift(request.images) if self._has_3d_rope else 0))
        added = [CachedSequence(group, member, (id, member), request) for member in range(len(request.seeds))]
        self.sequences += added
        return added

    def set_last_states(self, layer: torch.nn.Module, states: Tensor) -> None:
        """Stores a recurrent layer's states for the sequences that were added last."""
        if layer not in self.states:
            self.states[layer] = states.new_zeros(self.shape.rows, *states.shape[1:])
        self.states[layer][len(self.sequences) - len(states) : len(self.sequences)] = states

    def resume(self, sequence: CachedSequence, id: int, request: Request) -> None:
        """Hands a kept sequence to a request that continues it. The new part of the prompt is left unread."""
        sequence.name, sequence.request, sequence.drawn, sequence.state = (id, 0), request, 0, "running"
        sequence.tokens = [int(token) for token in request.prompt[len(sequence.group.prompt) :]]

    def drop(self, sequences: Iterable[CachedSequence]) -> None:
        for sequence in sequences:
            sequence.state = "gone"
        self.arrange()

    def arrange(self) -> None:
        """Puts running sequences first and kept ones next, and closes the gaps left by dropped sequences and groups."""
        running = [sequence for sequence in self.sequences if sequence.state == "running"]
        if len(running) == len(self.sequences):
            return
        kept = [sequence for sequence in self.sequences if sequence.state == "kept"]
        if moves := _rearrange(self.sequences, [running, kept]):
            sources, targets = self.on_device(np.array(moves).T)
            self.kv.move("own", sources, targets, max(self.sequences[target].cached for _, target in moves))
            for states in self.states.values():
                states.index_copy_(0, targets, states.index_select(0, sources))
        in_use = {sequence.group for sequence in self.sequences}
        if moves := _rearrange(self.groups, [[group for group in self.groups if group in in_use]]):
            sources, targets = self.on_device(np.array(moves).T)
            longest = max(len(self.groups[target].prompt) for _, target in moves)
            self.kv.move("prompts", sources, targets, longest - self.shape.common)

    def step_inputs(self, running: list[CachedSequence]) -> tuple[RowIndex, Tensor]:
        """Returns the index of the rows that a decoding step computes, and their table of `Rows`, [fields, rows]."""
        shape, place_of = self.shape, {group: place for place, group in enumerate(self.groups)}
        if self.has_fixed_shapes:  # only a few numbers of rows occur, since each needs its own CUDA graph
            rows, groups = min(shape.rows, max(_FEWEST_FIXED_ROWS, 1 << (len(running) - 1).bit_length())), shape.groups
        else:
            rows, groups = len(running), 1 + max(place_of[sequence.group] for sequence in running)
        known = [
            Rows(
                cell=place_of[sequence.group] * shape.size + sequence.cell,
                common=shape.common,
                prompt=len(sequence.group.prompt) - shape.common,
                cached=sequence.cached,
                token=sequence.tokens[-1],
                drawn=sequence.drawn,
                limit=sequence.request.limit if sequence.state == "running" else 0,
                seed=sequence.seed,
                rope_shift=sequence.group.rope_shift,
            )
            for sequence in self.sequences[:rows]
        ]
        table = np.zeros((len(Rows._fields), rows), np.int64)
        table[:, : len(known)] = np.array(known).T
        columns, row_at = Rows(*table), np.zeros(groups * shape.size, np.int64)
        row_at[columns.cell[: len(known)]] = range(len(known))
        lengths = shape.prompt, self.kv.shape.own
        if not self.has_fixed_shapes:
            lengths = min(shape.prompt, rounded_up(columns.prompt.max())), rounded_up(columns.cached.max() + 1)
            self.reserve(lengths[1])
        moved = self.on_device(table)
        return RowIndex(Rows(*moved).cell, self.on_device(row_at).view(groups, -1), *lengths), moved

    def on_device(self, array: np.ndarray) -> Tensor:
        return transfers.to_device(torch.from_numpy(np.ascontiguousarray(array)), self._device)

    def _allocated(self, own: int) -> CacheShape:
        """Returns the shape to allocate when rows need `own` tokens.

        With fixed shapes, rows get their full length at once, plus room to overrun it between two waits for the device.
        """
        if self.has_fixed_shapes:
            return self.shape._replace(own=self.shape.own + self.burst)
        return self.shape._replace(own=min(own, rounded_up(self.shape.own)))


def _rearrange(items: list[Any], sections: list[list[Any]]) -> list[tuple[int, int]]:
    """Reorders `items` into consecutive sections with the fewest moves, and returns each move's source and target."""
    place_of = {item: place for place, item in enumerate(items)}
    moves: list[tuple[int, int]] = []
    before, start = list(items), 0
    for section in sections:
        sources, targets = {place_of[item] for item in section}, set(range(start, start + len(section)))
        moves += zip(sorted(sources - targets), sorted(targets - sources), strict=True)
        start += len(section)
    for source, target in moves:
        items[target] = before[source]
    del items[start:]
    return moves
