"""Turns rows into samples: renders them, tokenizes them in batches, and fits them into `max_seq_len`."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.data.encoding.answer_digests import digest_of_pair, digests_of_chat
from torchtune_neuron.data.encoding.answer_tokens import encode_answers
from torchtune_neuron.data.encoding.fitting import Fitter
from torchtune_neuron.data.encoding.placing import place_images
from torchtune_neuron.data.encoding.rendering import Renderer
from torchtune_neuron.data.encoding.report import Lost, Report
from torchtune_neuron.data.encoding.store import Spanned, StoreWriter, weighted
from torchtune_neuron.data.encoding.turns import (
    Rendered,
)
from torchtune_neuron.data.readers.rows import BadRow, Row, require_utf8
from torchtune_neuron.data.shapes.examples import Chat, Example, Pair, Pretokenized, chats_of
from torchtune_neuron.data.shapes.marks import LeftOut, Refused
from torchtune_neuron.data.shapes.shape_reader import ShapeReader
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.images import BadImage
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.image_parts import sources_of
from torchtune_neuron.tokenizers.template import TemplateRefusal
from torchtune_neuron.utils.errors import UserError

_BATCH_CHARACTERS = 1 << 20
_IMAGE_BYTES_PER_CHARACTER = 16  # so a batch holds about 16 MiB of encoded images


@dataclass(frozen=True)
class EncodingOptions:
    max_seq_len: int
    train_on: str
    skip_bad_rows: bool
    tools: dict[str | None, list[Any]] | None = None  # for episodes: the schemas, by a row's `environment`
    has_environment: bool = False


class Pending(NamedTuple):
    """A row that has been rendered, and waits for its batch to be tokenized."""

    row: int
    place: str
    example: Example
    sides: list[list[Rendered]]  # two for a pair, none for token ids


class Encoder:
    def __init__(self, chat_format: ChatFormat, shapes: ShapeReader, options: EncodingOptions) -> None:
        self.report = Report()
        self._format, self._tokenizer = chat_format, chat_format.tokenizer
        self.shapes, self.options = shapes, options
        self._renderer = Renderer(chat_format, options.train_on, shapes.ignore_override)
        self._fitter = Fitter(self._tokenizer, self._renderer.markers, options.max_seq_len, options.train_on)
        self._special_ids = {self._tokenizer.whole_tokens[text] for text in self._tokenizer.special_tokens}
        self._extras: dict[int, Any] = {}  # by row number: data that a method needs besides the tokens

    def write(self, rows: Iterable[tuple[int, Row]], store: StoreWriter) -> None:
        occurs = np.zeros(self._tokenizer.vocab_size, bool)
        self.shapes.images.loader.on_file = store.note_image_file
        with _manual_garbage_collection():
            for batch in self._batches(rows):
                samples, examples = list(self._tokenize(batch)), {pending.row: pending.example for pending in batch}
                occurs[store.append(samples, self._extras)] = True
                store.append_answer_digests(
                    [self.answer_digests(examples[row], sequences[0].rejected) for row, sequences in samples]
                )
                self._extras.clear()
                gc.collect(1)
        self.report.whole_tokens = sorted(token for token in self._tokenizer.whole_tokens.values() if occurs[token])
        self.report.largest_token = int(np.flatnonzero(occurs).max(initial=0))
        self.report.end_tokens = sorted(self._fitter.end_tokens & self._special_ids)
        store.finish(self.report)

    def samples(self, rows: Iterable[tuple[int, Row]]) -> list[Sample]:
        """Encodes rows without a store. Each sample's index is its row's number."""
        encoded = (sample for batch in self._batches(rows) for sample in self._tokenize(batch))
        samples = [
            Sample([weighted(*sequence) for sequence in sequences], row, self._extras.get(row, {}).get("values", {}))
            for row, sequences in encoded
        ]
        self._extras.clear()
        return samples

    def answer_digests(self, example: Example, is_rejected: bool) -> list[int]:
        """Returns the digests of a sample's trained answers. Plain text, token ids and bare prompts have none.

        `is_rejected` selects a side where each side of a pair is a sample of its own.
        """
        kind, system_prompt = self.shapes.kind, self._format.system_prompt
        if isinstance(example, Pair) and (kind.is_labelled or kind.drops_rejected):
            example = example.rejected if is_rejected else example.chosen
        if kind.only_prompts or not isinstance(example, Chat | Pair):
            return []
        if isinstance(example, Pair):
            return [digest_of_pair(example, system_prompt)]
        return digests_of_chat(example, system_prompt, last_only=self.options.train_on == "last")

    def _batches(self, rows: Iterable[tuple[int, Row]]) -> Iterator[list[Pending]]:
        batch, characters = [], 0
        for number, row in rows:
            place = row.place
            self.report.first_row = number - self.report.rows
            self.report.rows += 1
            try:
                pending = self._render(number, row)
            except (BadRow, BadImage, TemplateRefusal) as problem:
                cause = str(problem).rstrip(".")
                if not self.options.skip_bad_rows:
                    raise UserError(f"{place}: {cause}. To skip such rows, set on_bad_row=skip.") from None
                self.report.lose("broken", f"{place}: {cause}")
            except Refused as problem:
                raise UserError(f"{place}: {problem}") from None
            except LeftOut as reason:
                self.report.leave_out(str(reason), place)
            except Lost as reason:
                self.report.lose(str(reason), place)
            else:
                batch.append(pending)
                characters += sum(len(rendered.text) for side in pending.sides for rendered in side) + 100
                if isinstance(pending.example, Pretokenized):
                    characters += len(pending.example.ids)
                elif sources := [source for chat in chats_of(pending.example) for source in sources_of(chat.messages)]:
                    self.report.note_images([source.digest for source in sources])
                    characters += sum(source.bytes_held for source in sources) // _IMAGE_BYTES_PER_CHARACTER
            if characters > _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _render(self, number: int, row: Row) -> Pending:
        (example, layout), place = self.shapes.load(row), row.place
        if self.shapes.kind.needs_pairs and not isinstance(example, Pair):
            raise BadRow(f"preference training needs 'chosen' and 'rejected' columns, but this is {layout.description}")
        notes: set[str] = set()
        if isinstance(example, Pair) and self.shapes.kind.drops_rejected:
            notes.add("only the chosen answer is trained; the dpo recipe uses both")
            example = example.chosen
        self.report.recognise(layout.description)
        for chat in chats_of(example):
            self.report.check_label(chat, place)
        if isinstance(example, Pretokenized):
            sides = []
            self._require_known_ids(example.ids)
        elif isinstance(example, str):
            sides = [[self._renderer.text(example, notes)]]
        elif isinstance(example, Pair):
            self._renderer.template_limits.turn_thinking_on(example)  # for both sides, which share a prompt
            sides = [self._render_chat(chat, notes) for chat in example]
        else:
            sides = [self._render_chat(example, notes)]
        for rendered in chain.from_iterable(sides):
            require_utf8(rendered.text)
        for chat in chats_of(example)[:1]:  # of a pair, the chosen side
            self._note_answers(chat)
        for note in sorted(notes):
            self.report.note(note, place)
        return Pending(number, place, example, sides)

    def _note_answers(self, chat: Chat) -> None:
        if self.report.answers is not None:
            bare = self._renderer.markers.without_ends(chat)
            self.report.note_answers(bare, last_only=self.options.train_on == "last")

    def _require_known_ids(self, ids: list[int]) -> None:
        if outside := [token for token in ids if not 0 <= token < self._tokenizer.vocab_size]:
            raise BadRow(f"token id {outside[0]} is outside the vocabulary of {self._tokenizer.vocab_size:,}")
        if (processor := self._format.image_processor) and self._tokenizer.whole_tokens[processor.feature_token] in ids:
            raise BadRow(f"its ids have {processor.feature_token}, but no image. Give the row as a chat with images")

    def _placed(self, sequence: Spanned, example: Example) -> Spanned:
        """Returns a sequence with the images that its chat has up to its end."""
        if not self.report.images or not (chats := chats_of(example)):
            return sequence
        images = self._format.images_of(chats[-1 if sequence.rejected else 0].messages)
        return sequence._replace(images=place_images(sequence.ids, images, self._format))

    def _render_chat(self, chat: Chat, notes: set[str]) -> list[Rendered]:
        self._renderer.template_limits.turn_thinking_on([chat])
        self.report.note_chat(chat)
        return self._renderer.chat(chat, notes)

    def _tokenize(self, batch: list[Pending]) -> Iterator[tuple[int, list[Spanned]]]:
        texts = [rendered for pending in batch for side in pending.sides for rendered in side]
        encoded = encode_answers(texts, self._tokenizer, self.options.max_seq_len)
        for row, place, example, sides in batch:
            tokenized = [[sequence for _ in side for sequence in next(encoded)] for side in sides]
            if len(tokenized) == 2:
                tokenized[1] = [sequence._replace(rejected=True) for sequence in tokenized[1]]
            tokenized = [[self._placed(sequence, example) for sequence in side] for side in tokenized]
            try:
                if isinstance(example, str):
                    samples = self._fitter.split_text(tokenized[0][0].ids, self.report, place)
                elif isinstance(example, Pretokenized):
                    samples = self._fitter.fit_ids(example, self.report, place)
                else:
                    samples = self._samples(tokenized, place)
            except Lost as reason:
                self.report.lose(str(reason), place)
            else:
                yield from ((row, sequences) for sequences in samples)

    def _samples(self, sides: list[list[Spanned]], place: str) -> list[list[Spanned]]:
        return [self._fitter.fit_chats(sides, self.report, place)]


@contextmanager
def _manual_garbage_collection() -> Iterator[None]:
    """Turns automatic garbage collection off.

    Otherwise the garbage collector would traverse every list of tokens many times.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
