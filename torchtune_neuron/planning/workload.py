"""The sizes of a job's samples and steps: measured on some of its steps, or assumed when there is no data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from torchtune_neuron.config import Config
from torchtune_neuron.config.method import Generation
from torchtune_neuron.data.batches import Batches
from torchtune_neuron.data.dataset import Data
from torchtune_neuron.forest import Sample, TokenSequence
from torchtune_neuron.forest.passes import distinct_images, slots_needed, trained_tokens, widest
from torchtune_neuron.forest.sample import shared_length
from torchtune_neuron.images import Image

_MOST_SAMPLES = 4096
_SEARCHED_FOR_IMAGES = 64  # of the longest samples
_OPENING_TOKENS = 16


class Workload:
    """An assumed workload, in which every sample has `max_seq_len` tokens and no two share a prefix."""

    def __init__(self, config: Config) -> None:
        self.max_seq_len = length = config.max_seq_len or 1
        count = config.global_batch_size or max(1, (config.global_batch_tokens or 1) // length)
        weights = np.r_[0, np.ones(length - 1)]
        self.steps = [
            [Sample([TokenSequence(np.full(length, n), weights)], n) for n in range(min(count, _MOST_SAMPLES))]
        ]
        self.weights = [1.0]  # how many of the run's steps each of `steps` represents
        self.total_steps = self.epochs = self.most_sequences = 1
        self.most_trained, self.tokens = length, count * length
        self.is_complete = False  # whether `steps` covers the whole run

    def total(self, for_each_step: list[float] | list[int]) -> int:
        """Estimates a total for the whole run, given a value for each of `steps`."""
        return round(float(np.dot(self.weights, for_each_step)))

    def every_step(self) -> Iterator[list[Sample]]:
        return iter(self.steps)

    @cached_property
    def trained(self) -> int:
        return self.total([trained_tokens(step) for step in self.steps])

    @cached_property
    def largest_tree(self) -> int:
        return self.max_seq_len

    def largest_tree_within(self, most_runs: int | None) -> int:
        return self.largest_tree

    @cached_property
    def longest_sequence(self) -> int:
        return self.max_seq_len

    @cached_property
    def largest_step(self) -> int:
        """The most tokens that a step can have, before prefixes are merged."""
        return self.tokens

    @cached_property
    def largest_image(self) -> Image | None:
        return None

    @property
    def longest_concat_row(self) -> int:
        return min(self.largest_step, self.max_seq_len)

    def widest_row(self, packing: str) -> int:
        """Returns the width of a pass's widest row, under a packing that does not merge prefixes."""
        return self.longest_concat_row if packing == "concat" else self.longest_sequence

    @cached_property
    def mean_context(self) -> float:
        """The mean number of keys that a computed token attends to. A shared prefix is computed only once."""
        samples = self.steps[0]
        lengths = np.array([len(sequence.inputs) for sample in samples for sequence in sample.sequences])
        own = min(1.0, slots_needed(samples) / lengths.sum())
        return float((lengths**2).sum() / lengths.sum()) * (1 - own / 2)


class MeasuredWorkload(Workload):
    def __init__(self, config: Config, data: Data, batches: Batches, steps: int) -> None:
        self._config, self._batches, train = config, batches, data.train
        self._datasets = [train, *filter(None, [data.validation])]
        self.max_seq_len, self.total_steps, self.epochs = config.max_seq_len or 1, batches.total_steps, batches.epochs
        chosen = batches.spread(max(2, min(steps, _MOST_SAMPLES // len(batches.spread(1)[0].samples))))
        self.steps = [train.samples(batch.samples) for batch in chosen]
        # The last step of an epoch is short, so it represents only other such steps.
        short = [batch.ends_epoch and len(chosen) > 1 for batch in chosen]
        endings = sum(short) * self.total_steps // chosen[-1].step
        self.weights = [
            endings if is_short else (self.total_steps - endings) / (len(short) - sum(short)) for is_short in short
        ]
        self.tokens = self.total([int(train.tokens[batch.samples].sum()) for batch in chosen])
        self.most_sequences = max(int(dataset.sequences.max()) for dataset in self._datasets)
        self.most_trained = max(dataset.most_targets for dataset in self._datasets)
        self.is_complete = len(chosen) == self.total_steps and not data.validation

    def every_step(self) -> Iterator[list[Sample]]:
        return (self._batches.samples(batch.samples) for batch in self._batches)

    def allow_for_unseen(self, *, is_static: bool) -> None:
        """Leaves room for a stream's later samples: twice the longest so far, or `max_seq_len` for a fixed shape."""
        if any(part.store.report.estimated_rows is not None for part in self._datasets[0].parts):
            self.is_complete = False
            self.longest_sequence = self.max_seq_len if is_static else min(self.max_seq_len, 2 * self.longest_sequence)
            self.largest_tree = self.most_trained = max(self.largest_tree, self.most_sequences * self.longest_sequence)

    @cached_property
    def largest_tree(self) -> int:
        return max(dataset.largest(lambda sample: slots_needed([sample])) for dataset in self._datasets)

    def largest_tree_within(self, most_runs: int | None) -> int:
        if not most_runs:
            return self.largest_tree
        sizes = (
            dataset.largest(lambda sample: slots_needed([sample], most_runs=most_runs)) for dataset in self._datasets
        )
        return max(self.largest_tree, *sizes)

    @cached_property
    def longest_sequence(self) -> int:
        return max(dataset.largest(lambda sample: widest([sample])) for dataset in self._datasets)

    @cached_property
    def largest_image(self) -> Image | None:
        """The largest image in the measured steps and in the longest samples."""
        samples = [sample for step in self.steps for sample in step]
        for dataset in self._datasets:
            if dataset.has_images:
                samples += dataset.samples(np.argsort(-dataset.tokens)[:_SEARCHED_FOR_IMAGES])
        return max(distinct_images(samples), key=lambda image: image.tokens, default=None)

    @cached_property
    def largest_step(self) -> int:
        config, tokens = self._config, np.concatenate([dataset.tokens for dataset in self._datasets])
        if config.global_batch_tokens:
            return max(config.global_batch_tokens, int(tokens.max()))
        repeats = int(np.ceil(max(part.weight for part in self._datasets[0].parts)))
        size = config.global_batch_size or 1
        return int(np.repeat(np.sort(tokens)[::-1][:size], min(repeats, size))[:size].sum())


class RolloutWorkload(MeasuredWorkload):
    """A workload of prompts, each with a group of completions of the maximum length."""

    def __init__(self, config: Config, data: Data, batches: Batches, steps: int, generation: Generation) -> None:
        super().__init__(config, data, batches, max(2, steps // generation.group_size))
        self._generation, self.is_complete = generation, False
        self.prompts = self.steps
        inputs = [sample.sequences[0].keys for step in self.steps for sample in step]
        self.common_prefix = min(shared_length(inputs[0], tokens) for tokens in inputs)
        stored = max(int(dataset.tokens.max()) - 1 for dataset in self._datasets)
        self.longest_prompt = min(stored + generation.added_prompt_tokens, self.max_seq_len - 1)
        if generation.added_prompt_tokens:  # the added text goes before the tokens that open the assistant's turn
            self.common_prefix = max(0, self.common_prefix - _OPENING_TOKENS)
        self.steps = [
            [self._completed(prompt, n) for prompt in step for n in range(generation.group_size)] for step in self.steps
        ]
        self.tokens = self.total([sum(len(sample.sequences[0].tokens) for sample in step) for step in self.steps])
        self.most_trained = generation.max_new_tokens
        self.largest_tree = self.longest_sequence = min(self.max_seq_len, self.longest_prompt + self.most_trained)

    def _completed(self, sample: Sample, member: int) -> Sample:
        prompt = sample.sequences[0].inputs
        added = min(self._generation.added_prompt_tokens, self.max_seq_len - 1 - len(prompt))
        prompt = np.r_[prompt, np.full(added, sample.index)]
        new = np.full(min(self._generation.max_new_tokens, self.max_seq_len - len(prompt)), member)
        tokens, weights = np.r_[prompt, new], np.r_[prompt * 0, np.ones(len(new))]
        return replace(sample, sequences=[TokenSequence(tokens, weights, images=sample.sequences[0].images)])
