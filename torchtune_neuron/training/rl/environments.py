"""Makes, resets and scores the instances of a user's environment classes. Each serves one episode at a time."""

import copy
import inspect
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from torchtune_neuron.config.named_code import described
from torchtune_neuron.tools.threads import Task, Worker
from torchtune_neuron.tools.toolbox import Toolbox
from torchtune_neuron.training.rl.tool_calls import text_of
from torchtune_neuron.utils.errors import UserError, suggest


class Environment:
    """An instance, with the thread in which it is made and in which all its methods run."""

    def __init__(self, toolbox: Toolbox, worker: Worker) -> None:
        assert toolbox.factory
        self.worker, self.name = worker, toolbox.environment_type.__name__
        self.instance = _result(worker.submit(toolbox.factory), f"Creating {self.name} with no arguments failed")
        self.has_timed_out = False  # if so, a method may still be running, and the instance is not used again

    def reset(self, row: Mapping[str, Any], seed: int, number: int) -> str:
        """Starts an episode for row `number`, and returns the text to add to its prompt."""
        parameters = inspect.signature(self.instance.reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        with _seeded(seed):
            task = self.worker.submit(partial(self.instance.reset, **copy.deepcopy(row)))
            text = _result(task, f"{self.name}.reset failed on row {number}")
        if not (text is None or isinstance(text, str) or _is_blocks(text)):
            raise UserError(
                f"{self.name}.reset returned {text!r:.60} on row {number}. It must return the text to add to the "
                "prompt, or None."
            )
        return text_of(text, f"{self.name}.reset") if text else ""

    def start_scoring(self) -> Task:
        return self.worker.submit(self.instance.get_reward)

    def reward(self, task: Task, number: int, timeout: float | None) -> float | None:
        """Waits for `get_reward`. After a tool's timeout it may hang or fail too, which leaves the episode unscored."""
        if self.has_timed_out:
            if not wait([task.outcome], timeout).done:
                self.worker.abandon(task)
                return None
            if task.outcome.result().error:
                return None
        value = _result(task, f"{self.name}.get_reward failed on row {number}")
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise UserError(
                f"{self.name}.get_reward returned {value!r:.60} on row {number}. It must return a finite number, or "
                "None to leave an episode out."
            )
        return None if value is None else float(value)


class EnvironmentPool:
    """As in TRL, instances are made when they are first needed, and reused in later steps."""

    def __init__(self, toolboxes: Mapping[str | None, Toolbox], uses_threads: bool) -> None:
        self._toolboxes, self._uses_threads = toolboxes, uses_threads
        self._all: dict[str | None, list[Environment]] = {name: [] for name in toolboxes}
        self._taken = dict.fromkeys(toolboxes, 0)

    def take(self, name: str | None) -> Environment:
        if self._taken[name] == len(self._all[name]):
            self._all[name].append(Environment(self._toolboxes[name], Worker(self._uses_threads)))
        self._taken[name] += 1
        return self._all[name][self._taken[name] - 1]

    def take_back_all(self) -> None:
        self._all = {name: [each for each in own if not each.has_timed_out] for name, own in self._all.items()}
        self._taken = dict.fromkeys(self._all, 0)


def require_reset_arguments(kind: Any, columns: Iterable[str]) -> None:
    for name, parameter in list(inspect.signature(kind.reset).parameters.items())[1:]:
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and parameter.default is parameter.empty and name not in columns:
            raise UserError(
                f"{kind.__name__}.reset needs '{name}', but no row has that column. {suggest(name, columns)}"
            )


def _is_blocks(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(block, dict) and "type" in block for block in value)


def _result(task: Task, failure: str) -> Any:
    if error := task.outcome.result().error:
        raise UserError(f"{failure}: {described(error)}")
    return task.result()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, so that a random `reset` gives every episode of a group the same task."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
