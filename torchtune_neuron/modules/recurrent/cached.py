"""Recurrent layers during generation: each sequence caches its state, and the last inputs of its convolutions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchtune_neuron.modules.recurrent.paths import Paths, Rule

States = dict[nn.Module, Tensor]  # each tensor has a row for each sequence


class RecordingPaths:
    """`Paths` for prefill: runs a forest of prompts, and records every layer's state at the slots `last`."""

    def __init__(self, paths: Paths, last: Tensor) -> None:
        self._paths, self._last = paths, last
        self.states: States = {}

    def convolve(self, x: Tensor, weight: Tensor, layer: nn.Module) -> Tensor:
        slots = [self._last]
        for _ in range(len(weight) - 1):
            slots.insert(0, self._paths.parents[slots[0]])
        self.states[layer] = nn.functional.pad(x[0], (0, 0, 0, 1))[torch.stack(slots, 1)]  # [rows, taps, channels]
        return self._paths.convolve(x, weight, layer)

    def scan(self, rule: Rule, layer: nn.Module, *inputs: Any) -> Tensor:
        output, states = rule(self._paths.chunks, *inputs, exits=self._last)
        assert states is not None
        self.states[layer] = states
        return output


class SteppingPaths:
    """Advances the first rows of `states` in place, by one token each. Rows that `is_frozen` marks stay as they are."""

    def __init__(self, states: States, is_frozen: Tensor | None = None) -> None:
        self.states, self.is_frozen = states, is_frozen

    def convolve(self, x: Tensor, weight: Tensor, layer: nn.Module) -> Tensor:
        with self._advancing(layer, x.shape[1]) as recent:
            recent.copy_(torch.cat([recent[:, 1:], x[0, :, None]], 1))
            return (recent * weight).sum(1)[None]

    def scan(self, rule: Rule, layer: nn.Module, *inputs: Any) -> Tensor:
        with self._advancing(layer, len(inputs[0])) as state:
            return rule.step(state, *inputs)

    @contextmanager
    def _advancing(self, layer: nn.Module, rows: int) -> Iterator[Tensor]:
        state = self._state_of(layer)[:rows]
        if self.is_frozen is None:
            yield state
        else:
            advanced = state.clone()
            yield advanced
            state.copy_(torch.where(self.is_frozen.view(-1, *[1] * (state.dim() - 1)), state, advanced))

    def _state_of(self, layer: nn.Module) -> Tensor:
        return self.states[layer]


class BlockPaths(SteppingPaths):
    """Advances one block's states, which it hands out in the order in which prefill recorded them.

    To look them up by module would tie a compiled program to one block.
    """

    def __init__(self, states: list[Tensor], is_frozen: Tensor | None) -> None:
        super().__init__({}, is_frozen)
        self._remaining = list(states)

    def _state_of(self, layer: nn.Module) -> Tensor:
        return self._remaining.pop(0)


class ExtendingPaths:
    """Advances some rows of `states` by several tokens each, one token at a time.

    The slots contain every row's first new token, then every row's second, and so on. `counts[i]` is the number of rows
    that have an i-th new token. Rows with more new tokens come first.
    """

    def __init__(self, states: States, rows: Tensor, counts: list[int]) -> None:
        self._states, self._rows, self._counts = states, rows, counts

    def convolve(self, x: Tensor, weight: Tensor, layer: nn.Module) -> Tensor:
        with self._stepping(layer) as paths:
            return torch.cat([paths.convolve(step, weight, layer) for step in x.split(self._counts, 1)], 1)

    def scan(self, rule: Rule, layer: nn.Module, *inputs: Any) -> Tensor:
        steps = zip(*(x.split(self._counts) for x in inputs), strict=True)
        with self._stepping(layer) as paths:
            return torch.cat([paths.scan(rule, layer, *step) for step in steps])

    @contextmanager
    def _stepping(self, layer: nn.Module) -> Iterator[SteppingPaths]:
        state = self._states[layer].index_select(0, self._rows)
        yield SteppingPaths({layer: state})
        self._states[layer].index_copy_(0, self._rows, state)
