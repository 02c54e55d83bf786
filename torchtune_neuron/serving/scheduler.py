"""Runs all clients' requests on one sampler. One thread calls `run`, and any thread may hand it work."""

import queue
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from torchtune_neuron.generation.request import Request, Token
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.serving.guidance import Guide, schema_refusal
from torchtune_neuron.serving.refusal import Refusal
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed


@dataclass(eq=False)
class Work:
    """One client's request."""

    request: Request
    guide: Guide | None  # at the start of its grammar
    deliver: Callable[[list[Token] | Refusal], object]  # called on the sampler's thread
    unfinished: dict[int, list[int]] = field(init=False)  # each completion's tokens so far

    def __post_init__(self) -> None:
        self.unfinished = {member: [] for member in range(len(self.request.seeds))}


@dataclass
class _Part:
    """One of the sampler's requests. Work has one, unless it was restarted."""

    work: Work
    members: list[int]  # the completions of the work that it generates
    guides: list[Guide]


class Scheduler:
    def __init__(self, new_sampler: Callable[[], Sampler]) -> None:
        self._new_sampler, self._sampler = new_sampler, new_sampler()
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._parts: dict[int, _Part] = {}  # by the sampler's id
        self._waiting: deque[Work] = deque()
        self._suspects: deque[Work] = deque()  # they shared a step that failed. The first one runs, alone.

    def submit(self, work: Work) -> None:
        self._orders.put(partial(self._waiting.append, work))

    def cancel(self, work: Work, member: int | None = None) -> None:
        """Ends one completion, or all. They may have ended already."""
        self._orders.put(partial(self._drop, work, member))

    def stop(self) -> None:
        self._orders.put(None)

    def run(self) -> None:
        """Generates until `stop` is called."""
        while True:
            try:
                while not (self._orders.empty() and (self._parts or self._waiting or self._suspects)):
                    if (order := self._orders.get()) is None:
                        return
                    order()
                self._start_next()
                self._hand_out(self._sampler.step())
                continue
            except Exception as error:
                refusal = _refusal_for(error)
            self._restart(refusal)  # outside the handler, whose traceback holds on to the caches

    def _start_next(self) -> None:
        if self._suspects and not self._parts:
            self._start(self._suspects[0])
        while self._waiting and not self._suspects:
            self._start(self._waiting.popleft())

    def _start(self, work: Work) -> None:
        """Starts a request, or goes on from the tokens that its client already has."""
        request, unfinished = work.request, work.unfinished
        groups = [[member] for member in unfinished] if any(unfinished.values()) else [list(unfinished)]
        for members in groups:
            tokens, seeds = unfinished[members[0]], [request.seeds[member] for member in members]
            guides = [work.guide.after(tokens) for _ in members] if work.guide else []
            rest = request._replace(
                prompt=[*request.prompt, *tokens],
                limit=request.limit - len(tokens),
                seeds=[derive_seed(seed, len(tokens)) for seed in seeds] if tokens else seeds,
                constraints=guides,
            )
            try:
                self._parts[self._sampler.add(rest)] = _Part(work, members, guides)
            except Exception as error:
                return self._fail(work, _refusal_for(error))

    def _hand_out(self, tokens: list[Token]) -> None:
        by_work: dict[Work, list[Token]] = defaultdict(list)
        errors: dict[Work, str] = {}
        for token in tokens:
            part = self._parts[token.request]
            by_work[part.work].append(token._replace(member=part.members[token.member]))
            if part.guides and (error := part.guides[token.member].error):
                errors[part.work] = error
        for work, own in by_work.items():
            if work in errors:
                self._fail(work, schema_refusal(errors[work]))
                continue
            work.deliver(own)
            for token in own:
                work.unfinished[token.member].append(token.id)
                if token.ending:
                    del work.unfinished[token.member]
            if not work.unfinished:
                self._drop(work)

    def _drop(self, work: Work, member: int | None = None) -> None:
        if member is not None:
            work.unfinished.pop(member, None)
        is_over = member is None or not work.unfinished
        for line in (self._waiting, self._suspects):
            if is_over and work in line:
                line.remove(work)
        for id, part in [(id, part) for id, part in self._parts.items() if part.work is work]:
            if is_over or part.members == [member]:
                del self._parts[id]
                self._sampler.cancel(id)
            elif member is not None and member in part.members:
                self._sampler.cancel(id, part.members.index(member))

    def _fail(self, work: Work, refusal: Refusal) -> None:
        work.deliver(refusal)
        self._drop(work)

    def _restart(self, refusal: Refusal) -> None:
        """Replaces a sampler that has failed. If it had several requests, each now runs alone, to find the cause."""
        running = list(dict.fromkeys(part.work for part in self._parts.values()))
        self._sampler, self._parts = self._new_sampler(), {}
        if len(running) == 1:
            self._fail(running[0], refusal)
        else:
            self._suspects += running


def _refusal_for(error: Exception) -> Refusal:
    if isinstance(error, UserError):
        return Refusal(str(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return Refusal("This request needs more memory than there is. Lower max_tokens or n, or shorten the prompt.")
    log.warning("Generation failed:\n" + "".join(traceback.format_exception(error)))
    return Refusal("Generation failed. The server's log has the cause.", status=500)
