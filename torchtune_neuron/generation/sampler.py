"""Continues many prompts at once. As soon as enough have ended, the next ones take their places."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from torchtune_neuron.forest.passes import cut_into_passes
from torchtune_neuron.forest.sample import shared_length
from torchtune_neuron.generation.decoding import Decoder, Decoding, Ending, Request, Room, Token, prompt_sample
from torchtune_neuron.generation.forests import compute_dtype
from torchtune_neuron.modules.cache_size import bytes_per_token, group_bytes
from torchtune_neuron.utils.errors import UserError

TOKENS_PER_PASS = 4096
_REFILL_SHARE = 0.25  # of the places. A refill computes the common prefix again.
_ALIKE = 256  # tokens by which a prompt may be longer than twice its batch's shortest


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # with the one that stopped it
    log_probs: list[float] = field(default_factory=list)
    ending: Ending = "length"


@dataclass(frozen=True)
class Sampler:
    decoder: Decoder
    budget: int  # bytes for the caches. One request is always served.
    tokens_per_pass: int = TOKENS_PER_PASS

    def complete(
        self, requests: Sequence[Request], on_end: Callable[[], object] = lambda: None
    ) -> list[list[Completion]]:
        """Returns each request's completions, and calls `on_end` as each one ends."""
        results = [[Completion() for _ in request.seeds] for request in requests]
        for token in self.stream(requests):
            completion = results[token.request][token.member]
            completion.tokens.append(token.id)
            completion.log_probs.append(token.log_prob)
            if token.ending:
                completion.ending = token.ending
                on_end()
        return results

    @torch.no_grad()
    def stream(self, requests: Sequence[Request]) -> Iterator[Token]:
        """Yields tokens as they come. Those of one completion are in order."""
        if not all(len(request.prompt) for request in requests):
            raise UserError("A prompt is empty, so there is nothing to continue.")
        for waiting in _by_length(requests):
            room = self._room([requests[index] for index in waiting])
            decoding = Decoding(self.decoder, requests, room)
            while waiting or decoding.groups:
                free = room.groups - len(decoding.groups)
                if waiting and free >= min(len(waiting), max(1, _REFILL_SHARE * room.groups)):
                    samples = [prompt_sample(index, requests[index].prompt) for index in waiting[:free]]
                    del waiting[:free]
                    for part in cut_into_passes(samples, self.tokens_per_pass):
                        yield from decoding.start(part)
                else:
                    yield from decoding.advance()
            del decoding  # before the next one's caches exist

    def _room(self, requests: list[Request]) -> Room:
        model, backend = self.decoder.model, self.decoder.backend
        first, itemsize = np.asarray(requests[0].prompt), compute_dtype(model).itemsize
        common = min(shared_length(first, np.asarray(request.prompt)) for request in requests)
        size, own = max(len(each.seeds) for each in requests), max(each.limit for each in requests)
        prompt = max(len(each.prompt) for each in requests) - common
        free = self.budget - common * bytes_per_token(model.architecture, itemsize)
        fitting = free // group_bytes(model.architecture, itemsize, size, common, prompt, own)
        return Room(max(1, min(len(requests), fitting, backend.most_sequences // size)), size, common, prompt, own)


def _by_length(requests: Sequence[Request]) -> list[list[int]]:
    """Parts the requests so that no prompt is padded to many times its length. Alike ones are neighbours."""
    batches: list[list[int]] = []
    for index in sorted(range(len(requests)), key=lambda index: len(requests[index].prompt)):
        if requests[index].limit > 0:
            if not batches or len(requests[index].prompt) > 2 * len(requests[batches[-1][0]].prompt) + _ALIKE:
                batches.append([])
            batches[-1].append(index)
    return [sorted(batch, key=lambda index: np.asarray(requests[index].prompt).tobytes()) for batch in batches]
