"""One batch of sequences that are being generated, and their caches.

Running sequences fill the cache's first rows. After them come finished ones whose cache is kept to be continued.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.backends import Backend
from torchtune_neuron.forest import Forest, Sample, Targets, TokenSequence
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.generation.forests import compute_dtype, host_forest, to_device
from torchtune_neuron.generation.sampling import Sampling, TokenPicker
from torchtune_neuron.generation.stop_strings import Decode, reached_stop_string
from torchtune_neuron.modules import TargetLogits, TransformerDecoder
from torchtune_neuron.modules.attention.cached import (
    ExtendingAttention,
    Extension,
    KVCache,
    RecordingAttention,
    RowIndex,
    SteppingAttention,
)
from torchtune_neuron.modules.cache_size import CacheShape
from torchtune_neuron.modules.recurrent.cached import ExtendingPaths, RecordingPaths, States, SteppingPaths
from torchtune_neuron.utils import transfers

Ending = Literal["stop", "stop_string", "length"]  # "stop" is a stop token
_LENGTH_MULTIPLE = 16  # a matmul library prepares code for every shape that it meets
_MOST_SCORES = 1 << 24  # of one attention layer, in a pass that adds given tokens to kept caches


class Request(NamedTuple):
    """A prompt to be continued. Its tokens are the same with and without `continues`, which only saves work.

    A draw's noise follows from its seed and its position in the completion, so give each turn a seed of its own.
    """

    prompt: Sequence[int]  # the whole of it, earlier turns included
    limit: int  # of new tokens
    seeds: Sequence[int] = (0,)  # one for each completion
    sampling: Sampling = Sampling()
    stop_strings: Sequence[str] = ()  # the token that completes one is the last
    keep_cache: bool = False  # after a completion ends, until it is continued or cancelled
    continues: tuple[int, int] | None = None  # the request and member whose prompt and completion start this prompt


class Token(NamedTuple):
    request: int
    member: int  # which of the request's completions
    id: int
    log_prob: float
    ending: Ending | None


class SamplingModel(NamedTuple):
    """A model, with what the sampler needs of its device and its tokenizer."""

    model: TransformerDecoder
    backend: Backend
    stop_tokens: frozenset[int]
    usable_tokens: int  # the embedding may have more rows than the tokenizer has tokens
    decode: Decode


@dataclass(eq=False)
class Group:
    prompt: np.ndarray


@dataclass(eq=False)
class Row:
    """One sequence. When it is continued it keeps its group and its cell, and belongs to the new request."""

    group: Group
    cell: int  # in its group
    name: tuple[int, int]  # its request's id, and its member
    request: Request
    tokens: list[int] = field(default_factory=list)  # past the group's prompt
    cached: int = 0  # how many of them are in the cache. The last never is.
    drawn: int = 0  # how many of them were generated for this request
    state: Literal["running", "kept", "gone"] = "running"

    @property
    def seed(self) -> int:
        return self.request.seeds[self.name[1]]

    @property
    def unread(self) -> int:
        """How many given tokens must enter the cache before the row can generate."""
        return len(self.tokens) - 1 - self.cached

    def is_start_of(self, prompt: Sequence[int]) -> bool:
        """Whether `prompt` starts with the tokens in the cache, and has at least one more."""
        known = np.r_[self.group.prompt, self.tokens][:-1]
        return len(prompt) > len(known) and np.array_equal(prompt[: len(known)], known)


def prompt_sample(index: int, prompt: Sequence[int]) -> Sample:
    """A prompt with one target, a placeholder that marks where to predict from."""
    return Sample([TokenSequence(np.r_[prompt, 0], np.r_[np.zeros(len(prompt)), 1])], index)


def rounded_up(length: int) -> int:
    return int(length + -length % _LENGTH_MULTIPLE)


class Decoding:
    def __init__(self, model: SamplingModel, shape: CacheShape, tokens_per_pass: int) -> None:
        self.shape, self._model, self._tokens_per_pass = shape, model, tokens_per_pass
        self._burst = model.backend.tokens_between_waits
        self._is_fixed = self._burst > 1  # every step then runs all rows at their full lengths, so no shape changes
        like = torch.empty(0, dtype=compute_dtype(model.model), device=model.backend.device)
        self._cache = KVCache(model.model.architecture, like, self._allocated(_LENGTH_MULTIPLE))
        self._states: States = {}
        self._last_picker: tuple[list[Sampling], TokenPicker] | None = None
        self.groups: list[Group] = []
        self.rows: list[Row] = []

    @property
    def is_running(self) -> bool:
        return any(row.state == "running" for row in self.rows)

    def shape_in_use(self) -> CacheShape:
        """The shape with the shortest lengths that let every row reach its limit."""
        prompt = max((len(group.prompt) - self.shape.common for group in self.groups), default=0)
        own = max((len(row.tokens) - row.drawn + row.request.limit for row in self.rows), default=0)
        return self.shape._replace(prompt=prompt, own=own)

    def resize(self, shape: CacheShape) -> None:
        """`shape` must hold the present groups. Its common part may be shorter than before, but not longer."""
        old, self.shape = self.shape, shape
        self._cache.resize(self._allocated(self._cache.shape.own))
        if shape.rows != old.rows:
            for layer, states in self._states.items():
                self._states[layer] = states.new_zeros(shape.rows, *states.shape[1:])
                self._states[layer][: len(self.rows)] = states[: len(self.rows)]

    def start(self, requests: Mapping[int, Request]) -> list[Token]:
        """Computes the prompts of some requests, given by id, and returns the first token of each completion."""
        samples = [prompt_sample(id, request.prompt) for id, request in requests.items()]
        passes = cut_into_passes(samples, self._tokens_per_pass)
        return [token for each in passes for token in self._prefill(each, requests)]

    def resume(self, row: Row, id: int, request: Request) -> None:
        """Gives a kept row to a request that continues it. The next `advance` computes the new part of the prompt."""
        row.name, row.request, row.drawn, row.state = (id, 0), request, 0, "running"
        row.tokens = [int(token) for token in request.prompt[len(row.group.prompt) :]]

    def drop(self, rows: Iterable[Row]) -> None:
        for row in rows:
            row.state = "gone"
        self._arrange()

    def advance(self) -> list[Token]:
        """Generates a few tokens for every running row, and waits for the device only after the last."""
        self._arrange()
        running = [row for row in self.rows if row.state == "running"]
        while unread := [row for row in running if row.unread]:
            self._extend(unread)
        index, (tokens, counts, drawn, limits, seeds) = self._index(running)
        picker = self._picker(running, len(tokens))
        forest = _forest_of(torch.arange(len(tokens), device=tokens.device)[None])
        steps = min(self._burst, max(row.request.limit - row.drawn for row in running))

        # A recurrent state cannot be rewound, so one that is to be kept must stop changing when its row ends.
        keeping = [row for row in self.rows if row.request.keep_cache] if self._states and self._is_fixed else []
        is_frozen = stops = None
        if keeping:
            is_frozen, stops = drawn >= limits, self._moved(np.array(list(self._model.stop_tokens), np.int64))
            if any(row.request.stop_strings and row.state == "running" for row in keeping):
                steps = 1  # only the host can see a stop string

        picks = []
        for _ in range(steps):
            positions = self.shape.common + index.prompt_lengths + counts
            attend, paths = SteppingAttention(self._cache, index, counts), SteppingPaths(self._states, is_frozen)
            logits = self._model.model(
                replace(forest, tokens=tokens[None], positions=positions[None], attention=attend, paths=paths), _logits
            )
            picks.append(picker(logits, seeds, drawn))
            if len(picks) < steps:
                tokens, counts, drawn = picks[-1][0], counts + 1, drawn + 1
                if is_frozen is not None:
                    is_frozen = is_frozen | (drawn >= limits) | (tokens[:, None] == stops).any(1)
        return self._take(running, picks)

    def _prefill(self, samples: list[Sample], requests: Mapping[int, Request]) -> list[Token]:
        model, backend, common = self._model.model, self._model.backend, self.shape.common
        host = host_forest(samples, backend)
        ids = host.samples[host.targets.sequence[0]].tolist()
        ends = host.subtree_end[0].numpy()
        paths = [np.flatnonzero(ends[: last + 1] > last) for last in host.targets.slot[0].tolist()]
        width = max(map(len, paths))
        slots = self._moved(np.stack([np.pad(path, (0, width - len(path))) for path in paths]))
        forest = to_device(host, model, backend)
        attend = RecordingAttention(
            forest.attention, self._cache, len(self.groups), slots[0, :common], slots[:, common:]
        )
        recorded = RecordingPaths(forest.paths, forest.targets.slot[0])
        logits = model(replace(forest, attention=attend, paths=recorded), _logits)

        rows: list[Row] = []
        for id in ids:
            request = requests[id]
            self.groups.append(Group(np.asarray(request.prompt, np.int32)))
            rows += [Row(self.groups[-1], member, (id, member), request) for member in range(len(request.seeds))]
        prompt_of = self._moved(np.repeat(range(len(ids)), [len(requests[id].seeds) for id in ids]))
        for layer, states in recorded.states.items():
            if layer not in self._states:
                self._states[layer] = states.new_zeros(self.shape.rows, *states.shape[1:])
            self._states[layer][len(self.rows) : len(self.rows) + len(rows)] = states[prompt_of]
        self.rows += rows
        seeds = self._moved(np.array([row.seed for row in rows]))
        return self._take(rows, [self._picker(rows, len(rows))(logits[prompt_of], seeds, seeds * 0)])

    def _extend(self, unread: list[Row]) -> None:
        """Adds given tokens to the caches of some of these rows, as many as fit in one pass."""
        shape, rows = self.shape, sorted(unread, key=lambda row: -row.unread)
        keys = shape.common + shape.prompt + max(len(row.tokens) for row in rows)
        heads = max(1, self._model.model.architecture.num_heads)
        most = min(self._tokens_per_pass, max(_LENGTH_MULTIPLE, _MOST_SCORES // (keys * heads)))
        width = min(most, rows[0].unread)
        rows = rows[: most // width]
        is_new = np.arange(width)[:, None] < [row.unread for row in rows]
        offset_of, row_of = np.nonzero(is_new)
        slot_at = np.zeros((len(rows), width), np.int64)
        slot_at[row_of, offset_of] = range(len(row_of))
        table = np.array(
            [
                (self.rows.index(row), self.groups.index(row.group), len(row.group.prompt) - shape.common, row.cached)
                for row in rows
            ]
        ).T
        tokens = [rows[at].tokens[rows[at].cached + offset] for at, offset in zip(row_of, offset_of, strict=True)]
        positions = shape.common + (table[2] + table[3])[row_of] + offset_of
        for row in rows:
            row.cached += min(width, row.unread)
        lengths = int(table[2].max()), max(row.cached for row in rows)
        self._reserve(lengths[1])
        tensors: Any = map(self._moved, (*table, slot_at, row_of, offset_of))
        new = Extension(*tensors, *lengths)
        forest = replace(
            _forest_of(new.offset_of[None, :1]),  # one target, at slot 0, since no logits are needed
            tokens=self._moved(np.array([tokens])),
            positions=self._moved(positions[None]),
            attention=ExtendingAttention(self._cache, new),
            paths=ExtendingPaths(self._states, new.rows, is_new.sum(1).tolist()),
        )
        self._model.model(forest, lambda logits: None)

    def _index(self, running: list[Row]) -> tuple[RowIndex, list[Tensor]]:
        """The index of the rows that a step runs, and each one's latest token, two counts of tokens, limit and seed."""
        shape, place_of = self.shape, {group: place for place, group in enumerate(self.groups)}
        rows = self.rows if self._is_fixed else running
        groups = shape.groups if self._is_fixed else 1 + max(place_of[row.group] for row in running)
        table = np.zeros((7, shape.rows if self._is_fixed else len(rows)), np.int64)
        table[:, : len(rows)] = np.array(
            [
                (
                    place_of[row.group] * shape.size + row.cell,
                    len(row.group.prompt) - shape.common,
                    row.tokens[-1],
                    row.cached,  # a kept row's steps write past its tokens, where they do no harm
                    row.drawn,
                    row.request.limit if row.state == "running" else 0,
                    row.seed,
                )
                for row in rows
            ]
        ).T
        row_at = np.zeros(groups * shape.size, np.int64)
        row_at[table[0, : len(rows)]] = range(len(rows))
        lengths = shape.prompt, self._cache.shape.own
        if not self._is_fixed:
            lengths = min(shape.prompt, rounded_up(table[1].max())), rounded_up(table[3].max() + 1)
            self._reserve(lengths[1])
        cell_of, prompt_lengths, *others = self._moved(table)
        return RowIndex(cell_of, self._moved(row_at).view(groups, -1), prompt_lengths, *lengths), others

    def _picker(self, rows: list[Row], count: int) -> TokenPicker:
        """A picker for `count` rows, of which these are the first."""
        samplings = [row.request.sampling for row in rows]
        samplings += [samplings[0]] * (count - len(rows))
        if self._last_picker is None or self._last_picker[0] != samplings:
            self._last_picker = samplings, TokenPicker(samplings, self._model.usable_tokens, self._model.backend.device)
        return self._last_picker[1]

    def _take(self, rows: list[Row], picks: list[tuple[Tensor, Tensor]]) -> list[Token]:
        """Reads picked tokens off the device, and frees the rows and the prompts that they end."""
        columns: Any = torch.stack([torch.stack([ids.float(), log_probs]) for ids, log_probs in picks]).permute(2, 0, 1)
        found = []
        for row, picked in zip(rows, columns.tolist(), strict=False):
            for token, log_prob in picked:
                row.cached, row.drawn = len(row.tokens), row.drawn + 1
                row.tokens.append(int(token))
                ending = self._ending(row)
                found.append(Token(*row.name, int(token), log_prob, ending))
                if ending:
                    row.state = "kept" if row.request.keep_cache else "gone"
                    break
        if any(token.ending for token in found):
            self._arrange()
        return found

    def _ending(self, row: Row) -> Ending | None:
        stops = row.request.stop_strings
        if row.tokens[-1] in self._model.stop_tokens:
            return "stop"
        if stops and reached_stop_string(row.tokens, len(row.tokens) - row.drawn, stops, self._model.decode):
            return "stop_string"
        return "length" if row.drawn == row.request.limit else None

    def _arrange(self) -> None:
        """Puts running rows first and kept rows next, and closes the gaps that rows and groups have left."""
        rows = [[row for row in self.rows if row.state == state] for state in ("running", "kept")]
        if len(rows[0]) == len(self.rows):
            return
        if moves := _rearrange(self.rows, rows):
            sources, targets = self._moved(np.array(moves).T)
            self._cache.move("own", sources, targets, max(self.rows[target].cached for _, target in moves))
            for states in self._states.values():
                states.index_copy_(0, targets, states.index_select(0, sources))
        in_use = {row.group for row in self.rows}
        if moves := _rearrange(self.groups, [[group for group in self.groups if group in in_use]]):
            sources, targets = self._moved(np.array(moves).T)
            longest = max(len(self.groups[target].prompt) for _, target in moves)
            self._cache.move("prompts", sources, targets, longest - self.shape.common)

    def _reserve(self, own: int) -> None:
        """Lets every row hold this many tokens of its own."""
        if own > (now := self._cache.shape.own):
            self._cache.resize(self._allocated(max(2 * now, rounded_up(own))))

    def _allocated(self, own: int) -> CacheShape:
        """With fixed shapes, rows get their full length and room to overrun it between waits. Otherwise `own`."""
        shape = self.shape
        return shape._replace(own=shape.own + self._burst if self._is_fixed else min(own, rounded_up(shape.own)))

    def _moved(self, array: np.ndarray) -> Tensor:
        return transfers.to_device(torch.from_numpy(np.ascontiguousarray(array)), self._model.backend.device)


def _rearrange(items: list[Any], sections: list[list[Any]]) -> list[tuple[int, int]]:
    """Makes a list hold one section after the other, in the fewest moves. Returns each one's source and target."""
    place_of = {item: place for place, item in enumerate(items)}
    before, moves, start = list(items), [], 0
    for section in sections:
        sources, targets = {place_of[item] for item in section}, set(range(start, start + len(section)))
        moves += zip(sorted(sources - targets), sorted(targets - sources), strict=True)
        start += len(section)
    for source, target in moves:
        items[target] = before[source]
    del items[start:]
    return moves


def _forest_of(targets: Tensor) -> Forest:
    """A forest with targets at these slots, [1, m]. The caller sets its tokens, positions, attention and paths."""
    return Forest(targets, targets, targets, Targets(*[targets] * 4), targets[0], targets[0])


def _logits(logits: TargetLogits) -> Tensor:
    return logits.at(slice(None))
