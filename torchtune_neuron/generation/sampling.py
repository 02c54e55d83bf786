"""Picks tokens from logits, on the device. The random noise depends only on the sequence's seed and the position."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.utils import transfers

MOST_TOP_TOKENS = 20
_BLOCK = 256
# SplitMix64 (Steele, Lea and Flood 2014), with its constants as signed numbers.
_GAMMA, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None  # what `Request.seeds` are derived from; the sampler itself reads only those


class TokenPicker:
    """Picks a token for each row of logits, by that row's own `Sampling`. Work that no row needs is skipped."""

    def __init__(
        self,
        samplings: Sequence[Sampling],
        usable: int,
        device: torch.device,
        masks: Sequence[bytes | None] = (),
        lists_top: bool = False,
    ) -> None:
        """Only the first `usable` tokens can be picked. `masks` are the first rows' results of `Constraint.allowed`."""

        def column(values: Sequence[float], dtype: torch.dtype) -> Tensor:
            return transfers.to_device(torch.tensor(values, dtype=dtype, device="cpu"), device)[:, None]

        is_greedy = [not sampling.temperature for sampling in samplings]
        top_ks = [_candidate_count(sampling, usable) for sampling in samplings]
        least = torch.finfo(torch.float32).tiny
        self._usable, self._largest_k, self._all_greedy = usable, max(top_ks), all(is_greedy)
        self._temperatures = self._is_greedy = self._top_ks = self._top_ps = None
        if any(sampling.temperature not in (0, 1) for sampling in samplings):
            self._temperatures = column(
                [max(sampling.temperature or 1, least) for sampling in samplings], torch.float32
            )
        if len(set(is_greedy)) > 1:
            self._is_greedy = column(is_greedy, torch.bool)[:, 0]
        if len(set(top_ks)) > 1:
            self._top_ks = column(top_ks, torch.int64)
        if self._largest_k:
            self._top_ps = column([min(sampling.top_p, 1) for sampling in samplings], torch.float32)
        self._masks = transfers.to_device(_mask_table(masks, len(samplings), usable), device) if masks else None
        self._top_count = min(MOST_TOP_TOKENS, usable) if lists_top else 0
        # Computed here, because a compiler would treat it as an index, and so assume that it does not overflow.
        self._increments = torch.arange(1, math.ceil(usable / _BLOCK) + _BLOCK + 1, device=device) * _GAMMA

    @property
    def columns(self) -> dict[str, Tensor]:
        """The settings that have a value for each row."""
        names = "temperatures", "is_greedy", "top_ks", "top_ps", "masks"
        columns = {name: getattr(self, f"_{name}") for name in names}
        return {name: column for name, column in columns.items() if column is not None}

    @property
    def kind(self) -> Hashable:
        """Pickers of one kind run the same operators, and differ only in the values of their `columns`."""
        return self._largest_k, self._all_greedy, self._top_count, *self.columns

    def picks(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's token, and all that the host reads as one tensor, [fields, rows], to be copied at once.

        The fields are the token and its log-probability. With `lists_top`, they go on with the model's own
        log-probability of the token, the likeliest tokens, and those tokens' log-probabilities.
        """
        tokens, log_probs = self(logits, seeds, positions)
        picks = torch.stack([tokens.float(), log_probs])
        if not self._top_count:
            return tokens, picks
        own = logits.log_softmax(1)
        values, top = own[:, : self._usable].topk(self._top_count)
        return tokens, torch.cat([picks, own.gather(1, tokens[:, None]).T, top.float().T, values.T])

    def __call__(self, logits: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's token and its log-probability.

        As in training, the log-probability applies the temperature but not top-k, top-p or a mask.
        """
        scaled = logits if self._temperatures is None else (logits - logits.amax(1, True)).div_(self._temperatures)
        log_probs, candidates = scaled.log_softmax(1), logits[:, : self._usable]
        if self._masks is not None:
            bits = (self._masks[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device)) & 1
            candidates = candidates.masked_fill(bits.flatten(1)[:, : candidates.shape[1]] == 0, -math.inf)
        if self._all_greedy:
            tokens = candidates.argmax(1)
        else:
            tokens = self._race(candidates, _exponentials(seeds, positions, self._increments))
            if self._is_greedy is not None:
                tokens = torch.where(self._is_greedy, candidates.argmax(1), tokens)
        return tokens, log_probs.gather(1, tokens[:, None])[:, 0]

    def _race(self, logits: Tensor, exponentials: Tensor) -> Tensor:
        """Samples a token in proportion to its weight, by taking the largest weight / Exp(1).

        The first round picks a block of tokens, and the second a token within that block. This needs only a few hundred
        random numbers and, unlike an inverse CDF, the result seldom changes with rounding in the logits.
        """
        largest, count = logits.amax(1, True), logits.shape[1]
        weights = self._weights(logits, largest)
        if self._top_ps is not None:
            weights = self._truncated(weights, self._top_ps)
        sums = torch.nn.functional.pad(weights, (0, -count % _BLOCK)).unflatten(1, (-1, _BLOCK)).sum(2)
        outer, inner = exponentials.split([sums.shape[1], _BLOCK], 1)
        tokens = (sums / outer).argmax(1, True) * _BLOCK + torch.arange(_BLOCK, device=logits.device)
        places = tokens.clamp(max=count - 1)
        # Without top-k and top-p, the block's weights are computed again, so that a compiler need not store them all.
        in_block = (
            self._weights(logits.gather(1, places), largest) if self._top_ps is None else weights.gather(1, places)
        )
        return tokens[:, 0] + (torch.where(tokens < count, in_block, 0) / inner).argmax(1)

    def _weights(self, logits: Tensor, largest: Tensor) -> Tensor:
        shifted = logits - largest
        return (shifted if self._temperatures is None else shifted.div_(self._temperatures)).exp_()

    def _truncated(self, weights: Tensor, top_ps: Tensor) -> Tensor:
        best = weights.topk(self._largest_k).values
        if self._top_ks is not None:  # a row with a top-k of 0 gets a threshold of 0, and keeps every token
            best.masked_fill_(torch.arange(self._largest_k, device=best.device) >= self._top_ks, 0)
        sums = best.cumsum(1)
        last = (sums[:, :-1] < top_ps * sums[:, -1:]).sum(1, True)
        return weights.mul_(weights >= best.gather(1, last))


def _candidate_count(sampling: Sampling, usable: int) -> int:
    """Returns how many of the most likely tokens must be sorted to apply top-k and top-p, or 0 if neither applies."""
    if not sampling.temperature or (not sampling.top_k and sampling.top_p >= 1):
        return 0
    return min(sampling.top_k or usable, usable)


def _mask_table(masks: Sequence[bytes | None], rows: int, usable: int) -> Tensor:
    """Returns each row's bits in words of 32. A row without a mask allows every token."""
    table = np.full((rows, 4 * math.ceil(usable / 32)), 255, np.uint8)
    for row, mask in zip(table, masks, strict=False):
        if mask is not None:
            row[:] = np.frombuffer(mask[: len(row)].ljust(len(row), b"\0"), np.uint8)
    return torch.from_numpy(table.view("<i4"))


def _exponentials(seeds: Tensor, positions: Tensor, increments: Tensor) -> Tensor:
    state = _mixed(_mixed(seeds) + positions * _GAMMA)
    bits = _mixed(state[:, None] + increments)
    return -(((bits & (2**23 - 1)).float() + 0.5) / 2**23).log()


def _mixed(x: Tensor) -> Tensor:
    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ ((x >> shift) & (2 ** (64 - shift) - 1))

    return folded(folded(folded(x, 30) * _FIRST, 27) * _SECOND, 31)
