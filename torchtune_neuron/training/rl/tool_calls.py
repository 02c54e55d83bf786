"""Runs the tool calls of many episodes while the sampler decodes. A call that fails becomes an error for the model."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchtune_neuron.config.method_configs import GRPOSection
from torchtune_neuron.tokenizers.reply_calls import Call
from torchtune_neuron.tools.threads import Outcome, Task, Worker
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

# Decoding waits this many seconds for a call. With quick tools the batches then do not depend on timing, so a run
# repeats bit for bit, and episodes that called together read their results in one pass.
_PATIENCE = 0.1

Fault = Literal["errors", "timeouts", "cut_results"]


class Result(NamedTuple):
    text: str
    fault: Fault | None = None


@dataclass(eq=False)
class Calling:
    """The calls of one turn. They run one after another, in the order in which they were written."""

    calls: list[Call]
    tools: Mapping[str, Callable[..., Any]]
    worker: Worker
    results: list[Result] = field(default_factory=list)

    @property
    def next_call(self) -> Call:
        return self.calls[len(self.results)]


class ToolRunner:
    def __init__(self, settings: GRPOSection) -> None:
        self._settings, self._timeout = settings, settings.tool_timeout or math.inf
        self._waiting = deque[Calling]()
        self._running: dict[Calling, Task] = {}
        self._quickest: dict[str, float] = {}  # by tool, in seconds
        self._reported: set[tuple[str, Fault]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, calling: Calling) -> None:
        self._waiting.append(calling)

    def finished(self, *, waits: bool) -> set[Calling]:
        """Returns the turns that have all their results. With `waits`, there is at least one."""
        done: set[Calling] = set()
        while self.is_busy:
            while self._waiting and len(self._running) < self._settings.max_parallel_calls:
                self._start(self._waiting.popleft())
            if waits and not done:
                until = min(task.started for task in self._running.values()) + self._timeout
            else:
                until = max(self._awaited_until(calling, task) for calling, task in self._running.items())
            seconds = None if until == math.inf else max(0, until - time.monotonic())
            wait([task.outcome for task in self._running.values()], seconds, FIRST_COMPLETED)
            if not self._collect(done) and (done or not waits):
                break
        return done

    def _awaited_until(self, calling: Calling, task: Task) -> float:
        is_slow = self._quickest.get(calling.next_call.name, 0) > _PATIENCE
        return task.started if is_slow else task.started + _PATIENCE

    def _start(self, calling: Calling) -> None:
        (name, arguments), tools = calling.next_call, calling.tools

        def call() -> Any:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            return tools[name](**copy.deepcopy(arguments))  # the transcript keeps the originals

        self._running[calling] = calling.worker.submit(call)

    def _collect(self, done: set[Calling]) -> bool:
        """Takes the results of the calls that have returned or run out of time. Returns whether there were any."""
        before = len(self._running)
        for calling, task in list(self._running.items()):
            if task.outcome.done():
                outcome = task.outcome.result()
            elif time.monotonic() - task.started > self._timeout:
                calling.worker.abandon(task)
                outcome = Outcome(None, None, math.inf)
            else:
                continue
            del self._running[calling]
            name = calling.next_call.name
            calling.results.append(result := self._result(name, outcome))
            if name in calling.tools:
                self._quickest[name] = min(outcome.seconds, self._quickest.get(name, math.inf))
                self._report(name, result)
            if len(calling.results) == len(calling.calls):
                done.add(calling)
            else:
                self._waiting.appendleft(calling)
        return len(self._running) < before

    def _result(self, name: str, outcome: Outcome) -> Result:
        if outcome.seconds > self._timeout:
            return Result(_as_error(f"The tool did not finish within {self._timeout:g} seconds."), "timeouts")
        try:
            result = (
                Result(_as_error(outcome.error), "errors") if outcome.error else Result(text_of(outcome.value, name))
            )
        except UserError:
            raise
        except Exception as error:  # from the value's own __str__, or a number with too many digits
            result = Result(_as_error(error), "errors")
        most = self._settings.max_result_characters
        text = result.text[:most].encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
        if len(result.text) > most:
            return Result(f"{text}\n[{len(result.text) - most} more characters]", result.fault or "cut_results")
        return result._replace(text=text)

    def _report(self, name: str, result: Result) -> None:
        """Warns of each tool's first fault of each kind, since it may be the tool's and not the model's."""
        if not result.fault or (name, result.fault) in self._reported:
            return
        self._reported.add((name, result.fault))
        what = {
            "errors": f"failed, and the model was told {result.text[:200]}",
            "timeouts": f"ran past grpo.tool_timeout={self._timeout:g}",
            "cut_results": f"returned more than grpo.max_result_characters={self._settings.max_result_characters}",
        }[result.fault]
        needs_main = result.fault == "errors" and ("main thread" in result.text or "same thread" in result.text)
        remedy = " To run tools in the main thread, set grpo.tool_timeout=null." if needs_main else ""
        log.warning(f"The tool {name} {what}. Such calls are counted in tools/{result.fault}.{remedy}")


def text_of(value: Any, source: str) -> str:
    """Returns what a tool or `reset` returned as text. A list of content blocks is joined."""
    if isinstance(value, list) and value and all(isinstance(block, dict) for block in value):
        if all(block.get("type") == "text" and "text" in block for block in value):
            return "".join(block["text"] for block in value)
        if any(block.get("type") == "image" and "image" in block for block in value):
            raise UserError(f"{source} returned an image. Only a row's prompt can have images, so return text.")
    return str(value)


def _as_error(error: object) -> str:
    return str({"error": str(error)})
