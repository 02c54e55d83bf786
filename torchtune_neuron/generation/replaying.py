"""Chooses how a batch's decoding steps run: compiled, and replayed as a graph, where a trial shows that this works."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchtune_neuron.generation.batch_cache import BatchCache, Rows
from torchtune_neuron.generation.request import SamplingModel
from torchtune_neuron.generation.sampling import TokenPicker
from torchtune_neuron.generation.step import CompiledStep, Step
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.attention.cached import RowIndex, StepAttention, plain_step_attention
from torchtune_neuron.utils.console import log

_FEWEST_ROWS_TO_COMPILE = 8  # for a chat or a few validation answers, compiling takes longer than it saves
_TRIAL_STEPS = 2  # the second shows that a replay reads what the first one wrote
_TOLERANCE = 1e-3  # of a log-probability; a replay runs the same kernels on the same numbers
# Compiled code rounds differently, which in 16 bits moves a log-probability by a few hundredths.
_COMPILED_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.25, torch.float16: 0.25}


@dataclass
class _Support:
    """What works for a model. It outlasts samplers, so that a failure is met and reported only once."""

    attention: StepAttention
    compiles: bool = True
    replays: bool = True
    compared: set[Hashable] = field(default_factory=set)  # the kinds of picker whose compiled step was found right


_supports: WeakKeyDictionary[TransformerDecoder, _Support] = WeakKeyDictionary()


class Steps:
    """Keeps a batch's steps for as long as the tensors that they read stay where they are."""

    def __init__(self, model: SamplingModel, cache: BatchCache) -> None:
        if model.model not in _supports:
            _supports[model.model] = _Support(_working_attention(model))
        self._model, self._cache, self._support = model, cache, _supports[model.model]
        self._steps: dict[Hashable, tuple[Step, Callable[[], Tensor]]] = {}  # by number of rows and kind of picker
        self._layout: Hashable = None

    def prepared(self, index: RowIndex, table: Tensor, picker: TokenPicker) -> Callable[[], Tensor]:
        """Returns a function that runs the rows' next step at each call. A later call may overwrite the arguments."""
        if not self._cache.has_fixed_shapes:
            return Step(self._model, self._cache, self._support.attention, index, table, picker)
        if (layout := self._current_layout()) != self._layout:
            self._layout, self._steps, self._recorder = layout, {}, self._model.backend.graph_recorder()
        if (key := (table.shape[1], picker.kind)) not in self._steps:
            step = self._new_step(self._model, self._cache, self._support.attention, index, table, picker)
            self._steps[key] = step, self._replay_of(step) or step
            return self._steps[key][1]
        step, run = self._steps[key]
        step.table.copy_(table)
        step.index.row_at.copy_(index.row_at)
        for name, column in picker.columns.items():
            step.picker.columns[name].copy_(column)
        return run

    def _current_layout(self) -> Hashable:
        """Returns what a graph depends on, apart from a step's own tensors."""
        cache, model = self._cache, self._model.model
        parts = (part for stored in cache.kv.layers.values() for part in stored)
        tensors = *parts, *cache.states.values(), *model.parameters(), *model.buffers()
        return cache.shape, cache.kv.shape, *(tensor.data_ptr() for tensor in tensors)

    def _new_step(self, *arguments: Any) -> Step:
        may_compile = self._model.compiles and self._model.backend.compiles_by_default and self._support.compiles
        if may_compile and self._cache.shape.rows >= _FEWEST_ROWS_TO_COMPILE:
            try:
                found = _outcome(step := CompiledStep(*arguments), step, steps=1)
                is_known = step.picker.kind in self._support.compared
                if is_known or _agrees(found, Step(*arguments), _COMPILED_TOLERANCE[self._model.model.layer_dtype]):
                    self._support.compared.add(step.picker.kind)
                    return step
                reason = "the compiled step gave other log-probabilities"
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                reason = f"compiling it failed: {_gist(error)}"
            self._support.compiles = False
            log.warning(f"Decoding runs uncompiled, which is slower, because {reason}")
        return Step(*arguments)

    def _replay_of(self, step: Step) -> Callable[[], Tensor] | None:
        """Records a step as a graph, and returns what replays it, provided that a replay matches the step."""
        if self._recorder is None or not self._support.replays:
            return None
        expected = _outcome(step, step)
        try:
            with _trial(step):
                replay = self._recorder(step)
            if _matches(_outcome(step, replay), expected):
                return replay
            reason = "a replay did not match the step that it recorded"
        except Exception as error:
            reason = f"recording one failed: {_gist(error)}"
        self._support.replays = False
        log.warning(f"Decoding runs without a CUDA graph, which is slower, because {reason}")
        return None


def _working_attention(model: SamplingModel) -> StepAttention:
    try:
        return model.backend.step_attention(model.model)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning(f"Decoding uses plain attention, which is slower, because its own kernel failed: {_gist(error)}")
        return plain_step_attention


@contextmanager
def _trial(step: Step) -> Iterator[None]:
    """Lets a step run without consequence. It writes keys only where the real steps will write theirs."""
    table = step.table.clone()
    step.is_trial.fill_(True)
    try:
        yield
    finally:
        step.is_trial.fill_(False)
        step.table.copy_(table)


def _outcome(step: Step, run: Callable[[], Tensor], steps: int = _TRIAL_STEPS) -> Tensor:
    """Returns the picks of a trial, and the table after it."""
    with _trial(step):
        return torch.cat([*(run() for _ in range(steps)), step.table.float()])


def _matches(found: Tensor, expected: Tensor) -> bool:
    return torch.allclose(found, expected, rtol=0, atol=_TOLERANCE, equal_nan=True)


def _agrees(found: Tensor, reference: Step, tolerance: float) -> bool:
    """Whether a trial of one step has the reference's log-probabilities in at least half of the running rows.

    In the others, rounding may have picked another token.
    """
    rows = Rows(*reference.table)
    errors = (found[1] - _outcome(reference, reference, steps=1)[1]).abs()
    return bool((errors[rows.drawn < rows.limit] <= tolerance).float().mean() >= 0.5)


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
