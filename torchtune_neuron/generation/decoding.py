"""The sequences that are being generated, and their caches. Those that go on always fill the first rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.backends import Backend
from torchtune_neuron.forest import Forest, Sample, Targets, TokenSequence
from torchtune_neuron.generation.forests import compute_dtype, host_forest, to_device
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.modules import TargetLogits, TransformerDecoder
from torchtune_neuron.modules.attention.cached import KVCache, RecordingAttention, Seating, SteppingAttention
from torchtune_neuron.modules.recurrent.cached import RecordingPaths, States, SteppingPaths
from torchtune_neuron.utils import transfers

Ending = Literal["stop", "length"]
_LENGTH_MULTIPLE = 16  # a matmul library prepares code for every shape that it meets


class Request(NamedTuple):
    prompt: Sequence[int]
    limit: int  # of new tokens
    seeds: Sequence[int] = (0,)  # one for each completion


class Token(NamedTuple):
    request: int
    member: int
    id: int
    log_prob: float
    ending: Ending | None


class Decoder(NamedTuple):
    """A model, and how its tokens are chosen."""

    model: TransformerDecoder
    backend: Backend
    sampling: Sampling
    stop_tokens: frozenset[int]
    usable_tokens: int  # the table may have more rows than the tokenizer has tokens


class Room(NamedTuple):
    groups: int
    size: int  # of a group
    common: int
    prompt: int  # past the common part
    own: int


@dataclass
class _Row:
    request: int
    member: int
    token: int = 0  # the latest, which is not in the cache yet
    count: int = 0


def prompt_sample(index: int, prompt: Sequence[int]) -> Sample:
    """A prompt with one target, a placeholder that marks where to predict from."""
    return Sample([TokenSequence(np.r_[prompt, 0], np.r_[np.zeros(len(prompt)), 1])], index)


class Decoding:
    def __init__(self, decoder: Decoder, requests: Sequence[Request], room: Room) -> None:
        self._decoder, self._requests, self._room = decoder, requests, room
        self._burst = decoder.backend.tokens_between_waits
        self._is_fixed = self._burst > 1
        self._own_room = room.own + self._burst if self._is_fixed else _LENGTH_MULTIPLE
        like = torch.empty(0, dtype=compute_dtype(decoder.model), device=decoder.backend.device)
        lengths = room.common, room.prompt, self._own_room
        self._cache = KVCache(decoder.model.architecture, like, room.groups, room.groups * room.size, lengths)
        self._states: States = {}
        self.groups: list[int] = []  # the request of each
        self._rows: list[_Row] = []

    def start(self, samples: list[Sample]) -> Iterator[Token]:
        """Reads some prompts in one pass, and yields the first token of each of their completions."""
        model, backend, common = self._decoder.model, self._decoder.backend, self._room.common
        host = host_forest(samples, backend)
        indices = host.samples[host.targets.sequence[0]].tolist()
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

        rows = [_Row(index, member) for index in indices for member in range(len(self._requests[index].seeds))]
        prompt_of = self._moved(np.repeat(range(len(indices)), [len(self._requests[each].seeds) for each in indices]))
        for layer, states in recorded.states.items():
            if layer not in self._states:
                self._states[layer] = states.new_zeros(self._room.groups * self._room.size, *states.shape[1:])
            self._states[layer][len(self._rows) : len(self._rows) + len(rows)] = states[prompt_of]
        seeds = self._moved(np.array([self._requests[row.request].seeds[row.member] for row in rows]))
        picked = self._decoder.sampling.pick(logits[prompt_of], self._decoder.usable_tokens, seeds, seeds * 0)
        self.groups += indices
        self._rows += rows
        return self._take(rows, [picked])

    def advance(self) -> Iterator[Token]:
        """Generates a few tokens for every row, and waits for the device only after the last."""
        decoder, room = self._decoder, self._room
        seating, (tokens, counts, seeds) = self._seating()
        slots = torch.arange(len(tokens), device=tokens.device)[None]
        forest = Forest(
            slots, slots, slots, Targets(*[slots] * 4), slots[0], slots[0], paths=SteppingPaths(self._states)
        )
        picks = []
        for _ in range(min(self._burst, max(self._requests[row.request].limit - row.count for row in self._rows))):
            positions = room.common + seating.prompt_lengths + counts
            attend = SteppingAttention(self._cache, seating, counts)
            logits = decoder.model(
                replace(forest, tokens=tokens[None], positions=positions[None], attention=attend), _logits
            )
            counts = counts + 1
            picks.append(decoder.sampling.pick(logits, decoder.usable_tokens, seeds, counts))
            tokens = picks[-1][0]
        return self._take(list(self._rows), picks)

    def _seating(self) -> tuple[Seating, list[Tensor]]:
        """Where the rows stand, and each one's latest token, cached tokens and seed."""
        room, place_of = self._room, {request: place for place, request in enumerate(self.groups)}
        groups, rows = (room.groups, room.groups * room.size) if self._is_fixed else (len(self.groups), len(self._rows))
        table, row_at = np.zeros((5, rows), np.int64), np.zeros(groups * room.size, np.int64)
        for index, row in enumerate(self._rows):
            request, cell = self._requests[row.request], place_of[row.request] * room.size + row.member
            table[:, index] = (
                cell,
                len(request.prompt) - room.common,
                row.token,
                row.count - 1,
                request.seeds[row.member],
            )
            row_at[cell] = index
        lengths = room.prompt, self._own_room
        if not self._is_fixed:
            lengths = min(room.prompt, _rounded_up(table[1].max())), _rounded_up(table[3].max() + 1)
        if lengths[1] > self._own_room:
            self._own_room = min(2 * self._own_room, _rounded_up(room.own))
            self._cache.grow(self._own_room)
        cell_of, prompt_lengths, *others = self._moved(table)
        return Seating(cell_of, self._moved(row_at).view(groups, -1), prompt_lengths, *lengths), others

    def _take(self, rows: list[_Row], picks: list[tuple[Tensor, Tensor]]) -> Iterator[Token]:
        """Reads picked tokens off the device, and frees the rows and the prompts that they end."""
        columns: Any = torch.stack([torch.stack([ids.float(), log_probs]) for ids, log_probs in picks]).permute(2, 0, 1)
        found, ended = [], set()
        for row, picked in zip(rows, columns.tolist(), strict=False):
            for token, log_prob in picked:
                row.token, row.count = int(token), row.count + 1
                ending: Ending | None = "length" if row.count == self._requests[row.request].limit else None
                ending = "stop" if row.token in self._decoder.stop_tokens else ending
                found.append(Token(row.request, row.member, row.token, log_prob, ending))
                if ending:
                    ended.add(id(row))
                    break
        for source, target in _compact(self._rows, [id(row) in ended for row in self._rows]):
            self._cache.move("own", source, target, self._rows[target].count - 1)
            for states in self._states.values():
                states[target] = states[source]
        going_on = {row.request for row in self._rows}
        for source, target in _compact(self.groups, [request not in going_on for request in self.groups]):
            self._cache.move("prompts", source, target, len(self._requests[self.groups[target]].prompt))
        return iter(found)

    def _moved(self, array: np.ndarray) -> Tensor:
        return transfers.to_device(torch.from_numpy(array), self._decoder.backend.device)


def _compact(items: list[Any], is_gone: list[bool]) -> list[tuple[int, int]]:
    """Removes items from a list by moving its last ones into the gaps, and returns those moves."""
    count = is_gone.count(False)
    gaps = [place for place in range(count) if is_gone[place]]
    moves = list(zip((place for place in range(count, len(items)) if not is_gone[place]), gaps, strict=True))
    for source, target in moves:
        items[target] = items[source]
    del items[count:]
    return moves


def _logits(logits: TargetLogits) -> Tensor:
    return logits.at(slice(None))


def _rounded_up(length: int) -> int:
    return int(length + -length % _LENGTH_MULTIPLE)
