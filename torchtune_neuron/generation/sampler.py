"""Completes many prompts at once. Requests can join, continue earlier ones or be cancelled while others run.

Prompts of similar length share a batch, whose cache grows as requests join. All batches share one memory budget.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, islice

import numpy as np
import torch

from torchtune_neuron.forest.sample import shared_length
from torchtune_neuron.generation.batch_cache import BatchCache, CachedSequence, rounded_up
from torchtune_neuron.generation.decoding import Decoding
from torchtune_neuron.generation.request import Ending, Request, SamplingModel, Token
from torchtune_neuron.generation.sampling import MOST_TOP_TOKENS
from torchtune_neuron.modules.cache_size import CacheShape
from torchtune_neuron.utils.errors import UserError

TOKENS_PER_PASS = 4096
# This fraction of a batch's groups must be free before more requests start, because each start recomputes the common
# prefix.
_REFILL_SHARE = 0.25
_LENGTH_SLACK = 256  # a batch's longest prompt may exceed twice its shortest by this many tokens


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # including the token that ended it
    log_probs: list[float] = field(default_factory=list)
    ending: Ending = "length"


@dataclass(eq=False)
class _Batch:
    cache: BatchCache
    decoding: Decoding
    first_prompt: np.ndarray  # a prompt's keys, which start with the batch's common prefix
    shortest: int  # the length of the shortest prompt that the batch was opened for
    queue: dict[int, Request]  # by id: requests that fit the cache's shape, and wait for a free group

    def suits(self, request: Request) -> bool:
        shape, length = self.cache.shape, len(request.prompt)
        is_similar = _is_similar(self.shortest, length) and _is_similar(length, shape.common + shape.prompt)
        return is_similar and len(request.seeds) <= shape.size

    def step(self) -> list[Token]:
        groups = self.cache.shape.groups
        free = groups - len(self.cache.groups)
        if self.queue and free >= min(len(self.queue), max(1, _REFILL_SHARE * groups)):
            return self.decoding.start({id: self.queue.pop(id) for id in list(islice(self.queue, free))})
        return self.decoding.advance() if self.cache.is_running else []


class Sampler:
    """Generates tokens for requests.

    Apart from rounding, a request's tokens do not depend on which other requests run with it. A sampler is not
    thread-safe.
    """

    def __init__(self, model: SamplingModel, budget: int, tokens_per_pass: int = TOKENS_PER_PASS) -> None:
        """`budget` is the memory for all caches, in bytes.

        A request that runs alone is served even if it needs more.
        """
        self._model, self._budget, self._tokens_per_pass = model, budget, tokens_per_pass
        self._context = model.context or model.model.architecture.max_seq_len
        self._ids = count()
        self._waiting: dict[int, Request] = {}  # by id: requests that are not in a batch yet
        self._batches: list[_Batch] = []

    @property
    def is_busy(self) -> bool:
        """Whether any request still has tokens to generate."""
        return bool(self._waiting) or any(batch.queue or batch.cache.is_running for batch in self._batches)

    @property
    def reserved_bytes(self) -> int:
        """The memory that the caches need if every completion runs to its limit."""
        return sum(self._bytes(batch.cache.shape) for batch in self._batches)

    def add(self, request: Request) -> int:
        """Queues a request, and returns the id that its tokens will carry.

        A request that continues a completion takes over that completion's kept cache. The whole prompt is computed
        instead if the cache was evicted, if the prompt does not start with the cached tokens and images, if it adds an
        image, or if the request has several seeds. A completion that fills the model's context ends there, as at its
        limit.
        """
        return self._queue(self._checked(request))

    @torch.no_grad()
    def step(self, *, evicts: bool = True) -> list[Token]:
        """Starts the requests that fit, or generates the next tokens. Returns at least one token whenever `is_busy`.

        The exception is when only kept caches block the waiting requests, and `evicts` is false.
        """
        while self.is_busy:
            self._assign()
            tokens = [token for batch in self._batches for token in batch.step()]
            if not tokens:
                if not evicts:
                    break
                self._evict()
            self._close_empty_batches()
            if tokens:
                return tokens
        return []

    def cancel(self, id: int, member: int | None = None) -> None:
        """Ends a request, and frees any caches that it kept. It is safe to cancel a request that has already ended.

        With `member`, only that completion is ended or freed, and only if it has started.
        """
        if member is None:
            for queue in (self._waiting, *(batch.queue for batch in self._batches)):
                queue.pop(id, None)
        for cache in (batch.cache for batch in self._batches):
            cache.drop(
                sequence
                for sequence in cache.sequences
                if sequence.name[0] == id and member in (None, sequence.name[1])
            )
        self._close_empty_batches()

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

    def stream(self, requests: Sequence[Request]) -> Iterator[Token]:
        """Runs a list of requests to completion, and keeps no cache. A token's `request` is an index into the list."""
        if self.is_busy:
            raise RuntimeError("The sampler is running other requests, whose tokens would be lost. Use add and step.")
        checked = {index: self._checked(request) for index, request in enumerate(requests) if request.limit > 0}
        # Running one batch at a time needs the least memory. Sorting makes prompts with long common prefixes start
        # together.
        for indices in _by_length(checked):
            indices.sort(key=lambda index: requests[index].prompt_keys.tobytes())
            index_of = {self._queue(checked[index]._replace(keep_cache=False)): index for index in indices}
            try:
                while tokens := self.step():
                    yield from (Token(index_of[token.request], *token[1:]) for token in tokens)
            except GeneratorExit:
                for id in index_of:
                    self.cancel(id)
                raise

    def _checked(self, request: Request) -> Request:
        """Returns a request with a limit that fits the context.

        A bad request is refused before it joins a batch, where its failure would end the other requests too.
        """
        if not len(request.prompt):
            raise UserError("A prompt is empty, so there is nothing to continue.")
        ids, size = np.asarray(request.prompt), self._model.model.architecture.vocab_size
        if len(unknown := ids[(ids < 0) | (ids >= size)]):
            raise UserError(f"A prompt has the token {unknown[0]}, but the model's tokens are 0 to {size - 1}.")
        if request.images and self._model.model.vision is None:
            raise UserError("A prompt has an image, but the model was loaded without its vision tower.")
        if any(len(each.at) != each.image.tokens or each.at[-1] >= len(ids) for each in request.images):
            raise UserError("A prompt ends inside an image. It must have all of the image's tokens.")
        if (room := self._context - len(ids)) < 1:
            raise UserError(
                f"A prompt has {len(ids):,} tokens, which leaves no room in the model's context of {self._context:,}."
            )
        if request.limit < 1 or not len(request.seeds):
            raise UserError("A request must ask for at least one completion, of at least one token.")
        if not 0 <= (request.top_tokens or 0) <= MOST_TOP_TOKENS:
            raise UserError(f"A request can list 0 to {MOST_TOP_TOKENS} top tokens, not {request.top_tokens}.")
        if len(request.constraints) not in (0, len(request.seeds)):
            raise UserError("A request with constraints needs one for each of its completions.")
        return request._replace(limit=min(request.limit, room))

    def _queue(self, request: Request) -> int:
        id = next(self._ids)
        if not self._resume(id, request):
            self._waiting[id] = request
        return id

    def _kept(self) -> list[tuple[_Batch, CachedSequence]]:
        return [
            (batch, sequence)
            for batch in self._batches
            for sequence in batch.cache.sequences
            if sequence.state == "kept"
        ]

    def _resume(self, id: int, request: Request) -> bool:
        """Hands a request the cache that it continues, or frees that cache if it cannot be used.

        Returns whether it was used.
        """
        if request.continues is None:
            return False
        for batch, sequence in self._kept():
            if sequence.name == tuple(request.continues):
                shape, own = batch.cache.shape, len(request.prompt) - len(sequence.group.prompt) + request.limit
                if own > shape.own:
                    shape = shape._replace(own=rounded_up(own))
                if len(request.seeds) == 1 and sequence.can_continue_as(request) and self._resize(batch, shape):
                    batch.cache.resume(sequence, id, request)
                    return True
                self.cancel(*sequence.name)
        return False

    def _assign(self) -> None:
        """Moves waiting requests into batches.

        While the oldest request waits for memory no other may overtake it, or it could starve.
        """
        while self._waiting:
            oldest = next(iter(self._waiting))
            if not (any(self._join(batch, oldest) for batch in self._batches) or self._open_batch(oldest)):
                return

    def _join(self, batch: _Batch, oldest: int) -> bool:
        if not batch.suits(self._waiting[oldest]):
            return False
        start = old = batch.cache.shape
        if batch.queue:  # the batch needs more groups, so it gives up lengths that only finished requests needed
            start = batch.cache.shape_in_use()
        for ids in ([id for id, request in self._waiting.items() if batch.suits(request)], [oldest]):
            shape = _widened(start, batch.first_prompt, [*batch.queue.values(), *(self._waiting[id] for id in ids)])
            if shape.prompt != old.prompt:  # rounded, so that the next request is less likely to change the shape
                shape = shape._replace(prompt=rounded_up(shape.prompt))
            if self._resize(batch, shape, len(ids)):
                batch.queue |= {id: self._waiting.pop(id) for id in ids}
                return True
        return False

    def _open_batch(self, oldest: int) -> bool:
        first = self._waiting[oldest].prompt_keys
        similar = next(ids for ids in _by_length(self._waiting) if oldest in ids)
        for ids in (sorted(similar), [oldest]):
            requests = [self._waiting[id] for id in ids]
            shape = CacheShape(len(ids), max(len(request.seeds) for request in requests), len(first), 0, 0)
            shape = _widened(shape, first, requests)
            if groups := self._fitting_groups(shape, self._batches):
                cache = BatchCache(self._model, shape._replace(groups=groups))
                decoding = Decoding(self._model, cache, self._tokens_per_pass)
                shortest = min(len(request.prompt) for request in requests)
                queue = {id: self._waiting.pop(id) for id in ids}
                self._batches.append(_Batch(cache, decoding, first, shortest, queue))
                return True
        return False

    def _resize(self, batch: _Batch, shape: CacheShape, joining: int = 0) -> bool:
        """Resizes a batch to the lengths of `shape`, with as many groups for its queue as memory allows.

        Returns False, and changes nothing, if the groups in use would no longer fit.
        """
        in_use = len(batch.cache.groups)
        if (wanted := in_use + len(batch.queue) + joining) > shape.groups:
            shape = shape._replace(groups=max(wanted, 2 * shape.groups))
        groups = self._fitting_groups(shape, [other for other in self._batches if other is not batch])
        if groups < max(1, in_use):
            return False
        if (shape := shape._replace(groups=groups)) != batch.cache.shape:
            batch.cache.resize(shape)
        return True

    def _fitting_groups(self, shape: CacheShape, others: Collection[_Batch]) -> int:
        """Returns how many groups of this shape fit in the memory that the other batches leave."""
        common = self._bytes(shape._replace(groups=0))
        free = self._budget - common - sum(self._bytes(batch.cache.shape) for batch in others)
        fitting = free // (self._bytes(shape._replace(groups=1)) - common)
        most = max(1, self._model.backend.most_sequences // shape.size)
        return max(0 if others else 1, min(shape.groups, fitting, most))

    def _bytes(self, shape: CacheShape) -> int:
        return shape.bytes(self._model.model.architecture, self._model.model.layer_dtype.itemsize)

    def _evict(self) -> None:
        """Frees one group's kept caches. It is called when only kept caches block the waiting requests.

        It picks the oldest group, preferring batches that have a queue.
        """
        batch, oldest = min(self._kept(), key=lambda pair: (not pair[0].queue, pair[1].name))
        batch.cache.drop(sequence for sequence in batch.cache.sequences if sequence.group is oldest.group)

    def _close_empty_batches(self) -> None:
        in_use = [batch for batch in self._batches if batch.queue or batch.cache.sequences]
        if len(in_use) < len(self._batches):
            self._batches = in_use
            for batch in in_use:  # each may now have memory for more of its queue
                self._resize(batch, batch.cache.shape)


def _widened(shape: CacheShape, first_prompt: np.ndarray, requests: Sequence[Request]) -> CacheShape:
    """Returns `shape` with its lengths changed so that these requests fit too."""
    common = min(shape.common, *(shared_length(first_prompt, request.prompt_keys) for request in requests))
    longest = max(shape.common + shape.prompt, *(len(request.prompt) for request in requests))
    own = max(shape.own, *(request.limit for request in requests))
    return shape._replace(common=common, prompt=longest - common, own=own)


def _is_similar(shorter: int, longer: int) -> bool:
    return longer <= 2 * shorter + _LENGTH_SLACK


def _by_length(requests: Mapping[int, Request]) -> list[list[int]]:
    """Splits the requests' keys so that no prompt is padded to many times its length."""
    batches: list[list[int]] = []
    for key in sorted(requests, key=lambda key: len(requests[key].prompt)):
        if not batches or not _is_similar(len(requests[batches[-1][0]].prompt), len(requests[key].prompt)):
            batches.append([])
        batches[-1].append(key)
    return batches
