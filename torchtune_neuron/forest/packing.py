"""Splits a step's samples into passes for its ranks, and pads each pass for the device. The loss is unaffected."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchtune_neuron.forest.forest import Forest, Shape, build_forest
from torchtune_neuron.forest.passes import (
    concatenate,
    cut_into_passes,
    cut_within_runs,
    slots_needed,
    trained_tokens,
    widest,
)
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.utils.errors import UserError


class PackedBatch(NamedTuple):
    """One step, or one batch of validation, over all ranks."""

    passes: list[list[Sample]]  # pass `i` belongs to data rank `i % ranks`
    counts: dict[str, int]  # keyed by their names in metrics.jsonl
    samples: Sequence[Sample] = ()  # in their original order


@dataclass(frozen=True, kw_only=True)
class Packer:
    packing: str
    tokens_per_pass: int
    max_seq_len: int
    data_ranks: int = 1
    slot_multiple: int = 1
    fewest_slots: int = 1  # the smallest size that a forest is padded to
    pads_targets: bool = False  # whether targets are padded in the same way as slots
    shape: Shape | None = None  # the shape of every pass, on a backend that needs static shapes
    most_runs: int | None = None  # for that backend's flash kernel: the most runs of slots that a query's keys may form

    @property
    def merges_prefixes(self) -> bool:
        return self.packing == "tree"

    def pack(self, samples: Sequence[Sample]) -> PackedBatch:
        rows = concatenate(samples, self.max_seq_len) if self.packing == "concat" else samples
        if self.shape and self.most_runs:
            passes = cut_within_runs(rows, self.data_ranks, self.shape, self.most_runs)
        else:
            limit, ranks = self.tokens_per_pass, self.data_ranks
            passes = cut_into_passes(rows, limit, ranks, share=self.merges_prefixes, room=self.shape)
        if self.shape and (largest := max(map(self._needed_slots, passes))) > self.shape.rows * self.shape.slots:
            raise UserError(
                f"A sample needs {largest:,} tokens, more than fit in a pass (one micro-batch). Raise tokens_per_pass."
            )
        counts = {
            "samples": len(samples),
            "tokens": sum(len(sequence.tokens) for sample in samples for sequence in sample.sequences),
            "tokens_computed": sum(map(self.computed_slots, passes)),
            "tokens_trained": trained_tokens(samples),
        }
        return PackedBatch(passes, counts, samples)

    def forest(self, samples: list[Sample], like: Sample | None = None) -> Forest:
        """Builds the padded forest of one pass. `like` is any sample of the same batch."""
        return build_forest(samples, share=self.merges_prefixes, pad=self._padded, like=like, most_runs=self.most_runs)

    def computed_slots(self, samples: list[Sample]) -> int:
        """Returns the number of slots that a pass of these samples computes, including padding."""
        if self.shape:
            return self.shape.rows * self.shape.slots
        if self.merges_prefixes:
            return self._padded_slots(slots_needed(samples))
        return max(1, sum(len(sample.sequences) for sample in samples)) * self._padded_slots(widest(samples))

    def _needed_slots(self, samples: list[Sample]) -> int:
        return slots_needed(samples, share=self.merges_prefixes, most_runs=self.most_runs)

    def _padded(self, shape: Shape) -> Shape:
        if self.shape:
            return self.shape
        targets = self._padded_slots(shape.targets) if self.merges_prefixes and self.pads_targets else shape.targets
        return shape._replace(slots=self._padded_slots(shape.slots), targets=targets)

    def _padded_slots(self, slots: int) -> int:
        least = self.fewest_slots if self.merges_prefixes else 1
        return math.ceil(max(slots, least) / self.slot_multiple) * self.slot_multiple
