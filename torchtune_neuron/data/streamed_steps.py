"""Chooses each step's samples from streamed data. Every process reads the same rows, whatever the parallel layout."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.config.row_kinds import RowKind
from torchtune_neuron.config.schema import Config, as_list
from torchtune_neuron.data.batches import Batch, Place
from torchtune_neuron.data.dataset import Dataset, is_streamed
from torchtune_neuron.data.encoding.method_rows import with_prompt_targets
from torchtune_neuron.data.options import encoder_for, max_lost_share_of, sections_of, unknown_token
from torchtune_neuron.data.readers.sources import open_source
from torchtune_neuron.data.steps import StoredBatches
from torchtune_neuron.data.stream import Stream
from torchtune_neuron.data.validation import Overlap
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.seeds import derive_seed

_ROWS_AT_ONCE = 16  # rows to tokenize together when a step's share of a source is not known in advance


class _StepSamples(NamedTuple):
    samples: list[Sample]
    epoch: int
    ends_epoch: bool


def check_streaming(config: Config, kind: RowKind) -> None:
    if any(getattr(section, "streaming", False) for section in as_list(config.dataset_val)):
        raise UserError("Validation reads all of its data, so dataset_val cannot stream. Slice it: split=test[:1000].")
    if not is_streamed(config):
        return
    if not config.max_steps or config.epochs or config.max_steps_per_epoch:
        raise UserError("A stream's length is unknown, so dataset.streaming needs max_steps, and takes no epochs.")
    if isinstance(config.dataset_val, float):
        raise UserError("A fraction of a stream cannot be held out. Set dataset_val to a file, or to a slice of one.")
    if not kind.can_stream:
        raise UserError(
            "This recipe needs random access to its rows, so it cannot stream. Slice the data: split=train[:100000]."
        )
    if not config.shuffle and any(section.weight % 1 for section in as_list(config.dataset)):
        raise UserError(
            "With shuffle=false a stream can only be repeated in full, so its weight must be a whole number."
        )


class StreamedBatches:
    """The `Batches` of data that is read as the steps need it.

    With `shuffle`, several sources are mixed by their weights and sizes, and each restarts when it ends. Otherwise they
    are read one after another in each epoch. Samples are numbered in the order in which they are read.
    """

    has_fixed_indices = False
    description = "a stream"

    def __init__(
        self,
        start: Dataset,
        config: Config,
        chat_format: ChatFormat,
        vocab_size: int,
        held_out: Dataset | None = None,
    ) -> None:
        """`start` has each source's first rows, for planning. Samples that overlap `held_out` are skipped."""
        self._start, self._config = StoredBatches(start, config), config
        self.total_steps = self._start.total_steps
        overlap = Overlap(held_out) if held_out else None
        self._kind, self._vocab_size, self._decode = start.kind, vocab_size, chat_format.tokenizer.decode
        self._takes_images = start.has_images or bool(held_out and held_out.has_images)
        self._streams = [
            Stream(
                str(section.source),
                open_source(section, chat_format.tokenizer),
                encoder_for(section, name, config, chat_format, config.max_seq_len or 1, start.kind),
                derive_seed(config.seed, "stream", number) if config.shuffle else None,
                max_lost_share_of(section, config),
                overlap,
                has_images=start.has_images,
            )
            for number, (section, name) in enumerate(sections_of(config, "dataset"))
        ]
        sizes = np.array([part.size for part in start.parts])
        # For unmixed sources: which source each lap of an epoch reads.
        self._turns = [number for number, part in enumerate(start.parts) for _ in range(max(1, round(part.weight)))]
        self._shares = None
        if config.shuffle and len(sizes) > 1:
            self._shares = sizes if sizes.all() else np.array([part.weight for part in start.parts])
            self._shares = self._shares / self._shares.sum()
            by = "their weights and sizes" if sizes.all() else "their weights alone, since a size is unknown"
            log.info(f"The streams are mixed {' : '.join(f'{share:.1%}' for share in self._shares)}, by {by}.")
        self.epochs = 1 + int(self.total_steps * len(self._start.batch(1).samples) // (sizes.sum() or np.inf))
        self._max_samples_per_step = config.global_batch_size or (config.global_batch_tokens or 1) // 2
        self.sample_count = 0
        self.seek(0, None)
        if not config.resume_from_checkpoint:  # a resumed run has its order already
            for stream in self._streams:
                stream.decide_order()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of each source's first rows, and of the sizes of its files."""
        sizes = [[file.stat().st_size for file in part.files] for part in self._start.dataset.parts]
        return hashlib.sha256(repr((self._start.fingerprint, sizes)).encode()).hexdigest()[:16]

    def seek(self, step: int, place: Place | None) -> None:
        """Moves to the position that was stored after a step. Without one, `batch` reads from the start up to there."""
        if not place or len(place["streams"]) != len(self._streams):
            step, place = 0, {"streams": [None] * len(self._streams), "samples": 0, "laps": 0}
        self._step, self._taken, self._laps = step, place["samples"], place["laps"]
        self.sample_count = max(self.sample_count, self._taken + (self.total_steps - step) * self._max_samples_per_step)
        self._ahead: _StepSamples | None = None
        for stream, own_place in zip(self._streams, place["streams"], strict=True):
            stream.seek(own_place)
        self._places, self._current = {step: place}, (Batch(0, 0, np.zeros(0), False), list[Sample]())

    def place(self, step: int) -> Place | None:
        """Returns the streams' position after `step`, which must be the latest step or the one before it."""
        return self._places.get(step)

    def batch(self, step: int) -> Batch:
        if step < self._step:
            self.seek(0, None)
        while self._step < step:
            self._read_step()
        return self._current[0]

    def samples(self, indices: np.ndarray) -> list[Sample]:
        """Returns samples of the latest batch."""
        batch, samples = self._current
        return [samples[index - batch.samples[0]] for index in indices]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, range(1, self.total_steps + 1))

    def spread(self, count: int) -> list[Batch]:
        return self._start.spread(count)

    def announce(self) -> None:
        for stream in self._streams:
            stream.announce()

    def _read_step(self) -> None:
        samples, epoch, ends_epoch = self._ahead or self._take()
        self._ahead, streams = None, self._current_place()
        # Only the next batch shows whether this is the epoch's last full batch. Mixed sources have no epochs.
        if self._config.drop_last and self._shares is None and not ends_epoch:
            self._ahead = self._take()
            if self._ahead.ends_epoch and len(self._ahead.samples) != self._config.global_batch_size:
                self._ahead, streams, ends_epoch = None, self._current_place(), True
        for sample in samples:
            if (largest := max(int(sequence.tokens.max()) for sequence in sample.sequences)) >= self._vocab_size:
                raise unknown_token(self._decode([largest]))
            if not self._takes_images and any(sequence.images for sequence in sample.sequences):
                raise UserError(
                    "The stream has a row with an image, but its first rows had none, so the vision tower was not "
                    "loaded. Move a row with an image to the start, or remove dataset.streaming."
                )
        if self._kind.trains_prompts:
            samples = [with_prompt_targets(sample) for sample in samples]
        indices = np.arange(self._taken, self._taken + len(samples))
        numbered = [replace(sample, index=int(index)) for sample, index in zip(samples, indices, strict=True)]
        self._step, self._taken = self._step + 1, self._taken + len(samples)
        self._current = Batch(self._step, epoch, indices, ends_epoch), numbered
        self._places = {self._step - 1: self._places[self._step - 1], self._step: streams | {"samples": self._taken}}

    def _current_place(self) -> dict[str, Any]:
        return {"streams": [stream.place() for stream in self._streams], "laps": self._laps}

    def _take(self) -> _StepSamples:
        epoch = self._laps // len(self._turns)
        size, room, samples = self._config.global_batch_size, self._config.global_batch_tokens, list[Sample]()
        for stream in self._mixed() if self._shares is not None else self._in_turn():
            wanted = max(1, size - len(samples)) if size and self._shares is None else _ROWS_AT_ONCE
            if (sample := stream.peek(wanted)) is None:
                stream.next_lap()
                if self._shares is None:
                    self._laps += 1
                    if self._laps % len(self._turns) == 0:
                        return _StepSamples(samples, epoch, True)
                continue
            if room is not None:
                room -= sum(len(sequence.tokens) for sequence in sample.sequences)
            if len(samples) == size or (room is not None and room < 0 and samples):
                break
            samples.append(sample)
            stream.advance()
        return _StepSamples(samples, epoch, False)

    def _in_turn(self) -> Iterator[Stream]:
        return (self._streams[self._turns[self._laps % len(self._turns)]] for _ in count())

    def _mixed(self) -> Iterator[Stream]:
        random = np.random.RandomState(derive_seed(self._config.seed, "mix", self._step) % 2**32)
        return (self._streams[random.choice(len(self._streams), p=self._shares)] for _ in count())
