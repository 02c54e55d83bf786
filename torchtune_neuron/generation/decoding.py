"""Runs the model for one batch of sequences: it prefills their prompts, and then generates their tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.forest import Sample
from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.generation.batch_cache import LENGTH_MULTIPLE, BatchCache, CachedSequence
from torchtune_neuron.generation.constraint import Constraint
from torchtune_neuron.generation.forests import all_logits, bare_forest, host_forest, prompt_sample, to_device
from torchtune_neuron.generation.replaying import Steps
from torchtune_neuron.generation.request import Ending, Likelihoods, Request, SamplingModel, Token
from torchtune_neuron.generation.sampling import Sampling, TokenPicker
from torchtune_neuron.generation.stop_strings import reached_stop_string
from torchtune_neuron.modules.attention.cached import ExtendingAttention, Extension, RecordingAttention
from torchtune_neuron.modules.recurrent.cached import ExtendingPaths, RecordingPaths

_MOST_SCORES = 1 << 24  # attention scores of one layer, in a pass that adds prompt tokens to kept caches


class Decoding:
    def __init__(self, model: SamplingModel, cache: BatchCache, tokens_per_pass: int) -> None:
        self._model, self._cache, self._tokens_per_pass = model, cache, tokens_per_pass
        self._steps = Steps(model, cache)
        self._last_picker: tuple[tuple[list[Sampling], bool], TokenPicker] | None = None

    def start(self, requests: Mapping[int, Request]) -> list[Token]:
        """Prefills the prompts of some requests, given by id, and returns the first token of each completion."""
        samples = [prompt_sample(id, request.prompt, request.images) for id, request in requests.items()]
        passes = cut_into_passes(samples, self._tokens_per_pass)
        return [token for in_pass in passes for token in self._prefill(in_pass, requests)]

    def advance(self) -> list[Token]:
        """Generates a few tokens for every running sequence, and waits for the device only after the last of them."""
        cache = self._cache
        cache.arrange()
        running = [sequence for sequence in cache.sequences if sequence.state == "running"]
        while unread := [sequence for sequence in running if sequence.unread]:
            self._extend(unread)
        steps = min(cache.burst, max(sequence.request.limit - sequence.drawn for sequence in running))
        # A recurrent state cannot be rewound, and only the host can see that it must stop changing at a stop string.
        if cache.states and any(sequence.request.keep_cache and sequence.request.stop_strings for sequence in running):
            steps = 1
        if any(sequence.request.constraints for sequence in running):  # each mask depends on the token before it
            steps = 1
        index, table = cache.step_inputs(running)
        step = self._steps.prepared(index, table, self._picker(running, table.shape[1]))
        return self._take(running, [step() for _ in range(steps)])

    def _prefill(self, samples: list[Sample], requests: Mapping[int, Request]) -> list[Token]:
        model, backend, cache = self._model.model, self._model.backend, self._cache
        host = host_forest(samples, backend)
        ids = host.samples[host.targets.sequence[0]].tolist()
        ends = host.subtree_end[0].numpy()
        paths = [np.flatnonzero(ends[: last + 1] > last) for last in host.targets.slot[0].tolist()]
        width = max(map(len, paths))
        slots = cache.on_device(np.stack([np.pad(path, (0, width - len(path))) for path in paths]))
        forest = to_device(host, model, backend)
        lengths = cache.on_device(np.array([len(path) for path in paths]))
        attend = RecordingAttention(forest.attention, cache.kv, len(cache.groups), slots, lengths)
        recorded = RecordingPaths(forest.paths, forest.targets.slot[0])
        logits = model(replace(forest, attention=attend, paths=recorded), all_logits)

        added = [sequence for id in ids for sequence in cache.add(id, requests[id])]
        prompt_of = cache.on_device(np.repeat(range(len(ids)), [len(requests[id].seeds) for id in ids]))
        for layer, states in recorded.states.items():
            cache.set_last_states(layer, states[prompt_of])
        seeds = cache.on_device(np.array([sequence.seed for sequence in added]))
        _, picks = self._picker(added, len(added)).picks(logits[prompt_of], seeds, torch.zeros_like(seeds))
        return self._take(added, [picks])

    def _extend(self, unread: list[CachedSequence]) -> None:
        """Adds unread prompt tokens to the caches of these sequences, as many as fit in one pass."""
        cache, shape = self._cache, self._cache.shape
        sequences = sorted(unread, key=lambda sequence: -sequence.unread)
        keys = shape.common + shape.prompt + max(len(sequence.tokens) for sequence in sequences)
        heads = max(1, self._model.model.architecture.num_heads)
        most = min(self._tokens_per_pass, max(LENGTH_MULTIPLE, _MOST_SCORES // (keys * heads)))
        width = min(most, sequences[0].unread)
        sequences = sequences[: most // width]
        is_new = np.arange(width)[:, None] < [sequence.unread for sequence in sequences]
        offset_of, row_of = np.nonzero(is_new)
        slot_at = np.zeros((len(sequences), width), np.int64)
        slot_at[row_of, offset_of] = range(len(row_of))
        rows = np.array([cache.sequences.index(sequence) for sequence in sequences])
        groups = np.array([cache.groups.index(sequence.group) for sequence in sequences])
        prompt_lengths = np.array([len(sequence.group.prompt) - shape.common for sequence in sequences])
        counts = np.array([sequence.cached for sequence in sequences])
        tokens = [sequences[row].tokens[counts[row] + offset] for row, offset in zip(row_of, offset_of, strict=True)]
        shifts = np.array([sequence.group.rope_shift for sequence in sequences])
        positions = shape.common + (prompt_lengths + counts + shifts)[row_of] + offset_of  # only RoPE reads them
        for sequence in sequences:
            sequence.cached += min(width, sequence.unread)
        cache.reserve(max(sequence.cached for sequence in sequences))
        arrays = rows, groups, prompt_lengths, counts, is_new.sum(0), slot_at, row_of, offset_of
        fields: Any = *map(cache.on_device, arrays), int(prompt_lengths.max()), int(counts.max())
        new = Extension(*fields)
        forest = replace(
            bare_forest(new.offset_of[None, :1]),  # one target, at slot 0, since no logits are needed
            tokens=cache.on_device(np.array([tokens])),
            positions=cache.on_device(positions[None]),
            attention=ExtendingAttention(cache.kv, new),
            paths=ExtendingPaths(cache.states, new.rows, is_new.sum(1).tolist()),
        )
        self._model.model(forest, lambda logits: None)

    def _picker(self, sequences: list[CachedSequence], rows: int) -> TokenPicker:
        """Returns a picker for `rows` rows of logits. The first belong to `sequences`, and the rest are padding."""
        samplings = [sequence.request.sampling for sequence in sequences]
        samplings += [samplings[0]] * (rows - len(sequences))
        usable, device = self._model.usable_tokens, self._model.backend.device
        lists_top = any(sequence.request.top_tokens is not None for sequence in sequences)
        if any(sequence.request.constraints for sequence in sequences):
            constraints = map(_constraint_of, sequences)
            masks = [constraint.allowed() if constraint else None for constraint in constraints]
            self._last_picker = None
            return TokenPicker(samplings, usable, device, masks, lists_top)
        if self._last_picker is None or self._last_picker[0] != (samplings, lists_top):
            self._last_picker = (samplings, lists_top), TokenPicker(samplings, usable, device, (), lists_top)
        return self._last_picker[1]

    def _take(self, sequences: list[CachedSequence], picks: list[Tensor]) -> list[Token]:
        """Copies the picked tokens from the device, appends them to their sequences, and frees those that ended."""
        columns: Any = torch.stack(picks).permute(2, 0, 1)
        found = []
        for sequence, picked in zip(sequences, columns.tolist(), strict=False):
            constraint, top_tokens = _constraint_of(sequence), sequence.request.top_tokens
            for token, log_prob, *more in picked:
                sequence.cached, sequence.drawn = len(sequence.tokens), sequence.drawn + 1
                sequence.tokens.append(int(token))
                if constraint:
                    constraint.advance(int(token))
                ending = self._ending(sequence)
                likelihoods = None if top_tokens is None else _likelihoods(more, top_tokens)
                found.append(Token(*sequence.name, int(token), log_prob, ending, likelihoods))
                if ending:
                    sequence.state = "kept" if sequence.request.keep_cache else "gone"
                    break
        if any(token.ending for token in found):
            self._cache.arrange()
        return found

    def _ending(self, sequence: CachedSequence) -> Ending | None:
        tokens, stops = sequence.tokens, sequence.request.stop_strings
        if tokens[-1] in self._model.stop_tokens:
            return "stop"
        if stops and reached_stop_string(tokens, len(tokens) - sequence.drawn, stops, self._model.decode):
            return "stop_string"
        return "length" if sequence.drawn == sequence.request.limit else None


def _constraint_of(sequence: CachedSequence) -> Constraint | None:
    return sequence.request.constraints[sequence.name[1]] if sequence.request.constraints else None


def _likelihoods(fields: list[float], count: int) -> Likelihoods:
    picked, *top = fields
    ids, log_probs = top[: len(top) // 2], top[len(top) // 2 :]
    return Likelihoods(picked, list(zip(map(int, ids), log_probs, strict=True))[:count])
