"""One decoding step: it picks a token for each row, and advances the rows for the next step, all on the device."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.generation.batch_cache import BatchCache, Rows
from torchtune_neuron.generation.forests import all_logits, bare_forest
from torchtune_neuron.generation.request import SamplingModel
from torchtune_neuron.generation.sampling import TokenPicker
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.attention.cached import RowIndex, StepAttention, SteppingAttention, step_spans
from torchtune_neuron.modules.compiled_decoder import CompiledDecoder, Stream, logits_of
from torchtune_neuron.modules.recurrent.cached import SteppingPaths
from torchtune_neuron.modules.rope import RoPE
from torchtune_neuron.utils.compiling import vary


class Step:
    """Runs the model as it is."""

    def __init__(
        self,
        model: SamplingModel,
        cache: BatchCache,
        attention: StepAttention,
        index: RowIndex,
        table: Tensor,
        picker: TokenPicker,
    ) -> None:
        """`index` and `table` are from `cache.step_inputs`."""
        self._model, self._cache, self._attention = model, cache, attention
        self.index, self.table, self.picker = index, table, picker
        self._windows = tuple(dict.fromkeys(spec.window for spec in model.model.architecture.attentions))
        self._stop_tokens = cache.on_device(np.array(list(model.stop_tokens), np.int64))
        self.is_trial = table.new_zeros((), dtype=torch.bool)  # a trial leaves the recurrent states as they are

    def __call__(self) -> Tensor:
        """Returns the picks, as `TokenPicker.picks` does."""
        rows = Rows(*self.table)
        positions, spans, is_frozen = _places(rows, self._windows, self.is_trial)
        attend, paths = self._past(spans, is_frozen)
        forest = bare_forest(torch.arange(len(positions), device=positions.device)[None])
        forest = replace(forest, tokens=rows.token[None], positions=positions[None], attention=attend, paths=paths)
        return _pick_and_advance(self._model.model(forest, all_logits), self.picker, self.table, self._stop_tokens)

    def _past(self, spans: dict[int | None, Tensor], is_frozen: Tensor) -> tuple[SteppingAttention, SteppingPaths]:
        cache = self._cache
        # Without fixed shapes, a step has only running rows, and there are no trials.
        paths = SteppingPaths(cache.states, is_frozen if cache.has_fixed_shapes else None)
        return SteppingAttention(cache.kv, self.index, spans, self._attention), paths


class CompiledStep(Step):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, backend = self._model.model, self._model.backend
        self._decoder = CompiledDecoder(model, backend.compile)
        self._begin, self._finish = backend.compile(_begin), backend.compile(_finish)
        frequencies = model.frequencies(self.table.device)
        self._ropes, self._frequencies = tuple(frequencies), list(frequencies.values())
        vary(self.table, 1)
        for column in self.picker.columns.values():
            vary(column, 0)

    def __call__(self) -> Tensor:
        model, table = self._model.model, self.table
        rotations, spans, is_frozen = self._begin(
            table, self._windows, self.is_trial, self._ropes, self._frequencies, model.layer_dtype
        )
        by_rope = dict(zip(self._ropes, rotations, strict=True))
        stream = self._decoder(Rows(*table).token, by_rope, *self._past(spans, is_frozen))
        return self._finish(model, stream, self.picker, table, self._stop_tokens)


def _places(
    rows: Rows, windows: tuple[int | None, ...], is_trial: Tensor
) -> tuple[Tensor, dict[int | None, Tensor], Tensor]:
    """Returns the new tokens' RoPE positions, the keys that they see, and whose recurrent states must not change."""
    has_ended = rows.drawn >= rows.limit
    spans = step_spans(torch.stack([rows.common, rows.prompt, rows.cached + 1], 1), has_ended, windows)
    return rows.common + rows.prompt + rows.cached + rows.rope_shift, spans, has_ended | is_trial


def _pick_and_advance(logits: Tensor, picker: TokenPicker, table: Tensor, stop_tokens: Tensor) -> Tensor:
    rows = Rows(*table)
    tokens, picks = picker.picks(logits, rows.seed, rows.drawn)
    is_running = rows.drawn < rows.limit
    advanced = rows._replace(
        cached=torch.where(is_running, rows.cached + 1, rows.cached),
        token=tokens,
        drawn=rows.drawn + 1,
        limit=torch.where((tokens[:, None] == stop_tokens).any(1), 0, rows.limit),
    )
    table.copy_(torch.stack(advanced))
    return picks


def _begin(
    table: Tensor,
    windows: tuple[int | None, ...],
    is_trial: Tensor,
    ropes: tuple[RoPE, ...],
    frequencies: list[Tensor],
    dtype: torch.dtype,
) -> Any:
    positions, *others = _places(Rows(*table), windows, is_trial)
    return [rope.rotation(positions[None], dtype, own) for rope, own in zip(ropes, frequencies, strict=True)], *others


def _finish(model: TransformerDecoder, stream: Stream, picker: TokenPicker, table: Tensor, stops: Tensor) -> Tensor:
    return _pick_and_advance(logits_of(model, stream), picker, table, stops)
