"""Rows become samples: rendered, tokenized in batches, and cut to `max_seq_len`."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from torchtune_neuron.data.encoding.answer_digests import digest_of_pair, digests_of_chat
from torchtune_neuron.data.encoding.answer_tokens import encode_answers
from torchtune_neuron.data.encoding.omissions import CHATML_CAN, TemplateLimits
from torchtune_neuron.data.encoding.report import Report
from torchtune_neuron.data.encoding.store import Spanned, StoreWriter, weighted
from torchtune_neuron.data.encoding.templated import Markers
from torchtune_neuron.data.encoding.turns import (
    Rendered,
    Span,
    is_empty,
    render_chat,
    render_turns,
    trained_turns,
    with_breaks,
)
from torchtune_neuron.data.readers.rows import BadRow, Row, require_utf8
from torchtune_neuron.data.shapes.examples import Chat, Example, Pair, Pretokenized
from torchtune_neuron.data.shapes.marks import LeftOut, Refused
from torchtune_neuron.data.shapes.shape_reader import ShapeReader
from torchtune_neuron.forest.sample import Sample
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.base import any_of
from torchtune_neuron.tokenizers.template import TemplateRefusal
from torchtune_neuron.utils.errors import UserError

_BATCH_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class EncodingOptions:
    max_seq_len: int
    train_on: str
    skip_bad_rows: bool


class Pending(NamedTuple):
    row: int
    place: str
    example: Example
    sides: list[list[Rendered]]  # two for a pair, none for token ids


class Lost(Exception):
    """A sound row that gives nothing to train on."""


class Encoder:
    def __init__(self, chat_format: ChatFormat, shapes: ShapeReader, options: EncodingOptions) -> None:
        self.report = Report()
        self._format, self._tokenizer = chat_format, chat_format.tokenizer
        self.shapes, self.options, self._markers = shapes, options, Markers(chat_format)
        self._template_limits = TemplateLimits(chat_format, shapes.ignoring, options.train_on == "last")
        self._special_text = any_of(self._tokenizer.special_tokens)
        self._special_ids = {self._tokenizer.whole_tokens[text] for text in self._tokenizer.special_tokens}
        self._end_tokens: set[int] = set()
        self._extras: dict[int, Any] = {}  # by row, until they are stored
        self._too_long = f"no whole answer fits within max_seq_len={options.max_seq_len}"

    def write(self, rows: Iterable[tuple[int, Row]], store: StoreWriter) -> None:
        occurs = np.zeros(self._tokenizer.vocab_size, bool)
        with _collecting_by_hand():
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
        self.report.end_tokens = sorted(self._end_tokens & self._special_ids)
        store.finish(self.report)

    def samples(self, rows: Iterable[tuple[int, Row]]) -> list[Sample]:
        """Encodes rows without a store. Each sample's index is its row's number."""
        encoded = (each for batch in self._batches(rows) for each in self._tokenize(batch))
        samples = [
            Sample([weighted(*each) for each in sequences], row, self._extras.get(row, {}).get("values", {}))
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
        for number, (place, values) in rows:
            self.report.first_row = number - self.report.rows
            self.report.rows += 1
            try:
                pending = self._render(number, place, values)
            except (BadRow, TemplateRefusal) as problem:
                cause = str(problem).rstrip(".")
                if not self.options.skip_bad_rows:
                    raise UserError(f"{place}: {cause}. To count such rows and go on, set on_bad_row=skip.") from None
                self.report.lose("broken", f"{place}: {cause}")
            except Refused as problem:
                raise UserError(f"{place}: {problem}") from None
            except LeftOut as reason:
                self.report.leave_out(str(reason), place)
            except Lost as reason:
                self.report.lose(str(reason), place)
            else:
                batch.append(pending)
                characters += sum(len(each.text) for side in pending.sides for each in side) + 100
                characters += len(pending.example.ids) if isinstance(pending.example, Pretokenized) else 0
            if characters > _BATCH_CHARACTERS:
                yield batch
                batch, characters = [], 0
        yield batch

    def _render(self, number: int, place: str, values: object) -> Pending:
        example, layout = self.shapes.read(values)
        if self.shapes.kind.needs_pairs and not isinstance(example, Pair):
            raise BadRow(f"preference training needs 'chosen' and 'rejected' columns, but this is {layout.description}")
        notes: set[str] = set()
        if isinstance(example, Pair) and self.shapes.kind.drops_rejected:
            notes.add("only the chosen answer is trained; the dpo recipe uses both")
            example = example.chosen
        self.report.recognise(layout.description)
        if isinstance(example, Pretokenized):
            sides = []
            self._require_known_ids(example.ids)
        elif isinstance(example, str):
            sides = [[self._render_text(example, notes)]]
        elif isinstance(example, Pair):
            self._template_limits.turn_thinking_on(example)  # for both, since they share their prompt
            sides = [self._render_chat(chat, notes) for chat in example]
        else:
            sides = [self._render_chat(example, notes)]
        for rendered in (each for side in sides for each in side):
            require_utf8(rendered.text)
        for note in sorted(notes):
            self.report.note(note, place)
        return Pending(number, place, example, sides)

    def _require_known_ids(self, ids: list[int]) -> None:
        if outside := [token for token in ids if not 0 <= token < self._tokenizer.vocab_size]:
            raise BadRow(f"token id {outside[0]} is outside the vocabulary of {self._tokenizer.vocab_size:,}")

    def _render_text(self, text: str, notes: set[str]) -> Rendered:
        """Prepares plain text for tokenizing.

        BOS and EOS are added as ids, once. A text that ends as a turn does keeps that token in place of EOS.
        """
        text = self._markers.without_bos(text) if self._tokenizer.adds_bos else text
        body = self._markers.without_end(text)
        if not body.strip():
            raise Lost("the text is empty")
        self._note_special_text(body, notes)
        return Rendered(body + next(filter(text[len(body) :].startswith, self._markers.ends), ""), [])

    def _render_chat(self, chat: Chat, notes: set[str]) -> list[Rendered]:
        self.report.check_label(chat)
        self._template_limits.turn_thinking_on([chat])
        self.report.note_chat(chat)
        if (written := self._markers.as_written(chat)) is None:
            self._markers.refuse_templated(chat)
        chat = self._markers.without_ends(chat)
        answers = trained_turns(chat, last_only=self.options.train_on == "last")
        turns = [index for index in answers if not is_empty(chat.messages[index])]
        if not answers and any(each.get("weight") == 0 for each in chat.messages if each["role"] == "assistant"):
            raise LeftOut("every answer is marked as untrained")
        if not turns:
            raise Lost("the answer is empty" if answers else "no assistant message to train on follows a prompt")
        if written:
            notes.add("the prompt is already templated, and is used as it stands")
            return [written]
        if len(turns) < len(answers):
            notes.add("an empty answer is not trained")
        if any(message["role"] == "user" and is_empty(message) for message in chat.messages):
            notes.add("a user's message is empty")
        self._require_consistent_marks(chat, turns)
        texts = self._render_whole(chat, turns)
        if self._spells_out_framing(chat, turns, notes):
            return [*map(with_breaks, render_turns(self._markers.with_framing_as_text(chat), turns, self._format))]
        return texts

    def _render_prompt(self, chat: Chat) -> str:
        """The text of a chat that has no answer yet, if the template writes all of it."""
        return self._render_whole(chat, [])[0].text

    def _render_whole(self, chat: Chat, turns: list[int]) -> list[Rendered]:
        try:
            if turns:
                texts = render_turns(chat, turns, self._format)
            else:
                texts = [Rendered(render_chat(chat, chat.messages, self._format, prompt=True), [])]
        except TemplateRefusal as refusal:
            if chat.tools or any("tool_calls" in each or each["role"] == "tool" for each in chat.messages):
                raise BadRow(f"{str(refusal).rstrip('.')}. It may not write such use of tools. {CHATML_CAN}") from None
            raise
        if lost := self._template_limits.check(chat, turns, texts):
            raise Lost(f"the chat template leaves out {lost}. chat_template=chatml writes it")
        return texts

    def _require_consistent_marks(self, chat: Chat, turns: list[int]) -> None:
        """Refuses a message whose mark on its loss says otherwise than `train_on`."""
        trains_all, last_weight = self.options.train_on == "all", chat.messages[turns[-1]].get("weight", 1)
        for index, message in enumerate(chat.messages[: turns[-1] + 1]):
            if "weight_keys" not in message:
                continue
            weight = message["weight"]
            if trains_all and weight != last_weight:
                problem = "train_on=all trains every token alike. Set train_on=assistant"
            elif not trains_all and weight and message["role"] != "assistant":
                problem = f"the {message['role']}'s messages are trained only with train_on=all. Set that"
            else:
                continue
            key = message["weight_keys"][0]
            raise BadRow(
                f"'{key}' gives message {index + 1} a weight of {weight:g}, but {problem}, or ignore the key with "
                f"{self.shapes.ignoring(key)}"
            )

    def _spells_out_framing(self, chat: Chat, turns: list[int], notes: set[str]) -> bool:
        """Whether a trained answer holds the text of a token that frames turns. Notes the other special tokens."""
        found = False
        for index, message in enumerate(chat.messages):
            text = message["content"] if len(message) == 2 else " ".join(map(str, message.values()))
            if framing := self._markers.framing.search(text):
                if self.options.train_on == "all" and index < turns[-1]:
                    raise BadRow(
                        f"message {index + 1} holds {framing[0]}, which train_on=all would train as that token. "
                        "Remove it, or train only the answers"
                    )
                if index in turns:
                    found, text = True, self._markers.framing.sub("", text)
            self._note_special_text(text, notes)
        return found

    def _note_special_text(self, text: str, notes: set[str]) -> None:
        if found := self._special_text.search(text):
            notes.add(f"the text holds {found.group()}, which becomes that special token")

    def _tokenize(self, batch: list[Pending]) -> Iterator[tuple[int, list[Spanned]]]:
        texts = [each for pending in batch for side in pending.sides for each in side]
        encoded = encode_answers(texts, self._tokenizer, self.options.max_seq_len)
        for row, place, example, sides in batch:
            tokenized = [[sequence for _ in side for sequence in next(encoded)] for side in sides]
            if len(tokenized) == 2:
                tokenized[1] = [sequence._replace(rejected=True) for sequence in tokenized[1]]
            try:
                if isinstance(example, str):
                    samples = self._split_text(tokenized[0][0].ids, place)
                elif isinstance(example, Pretokenized):
                    samples = self._fit_ids(example, place)
                else:
                    samples = self._samples(tokenized, place)
            except Lost as reason:
                self.report.lose(str(reason), place)
            else:
                yield from ((row, sequences) for sequences in samples)

    def _samples(self, sides: list[list[Spanned]], place: str) -> list[list[Spanned]]:
        return [self._fit_chats(sides, place)]

    def _split_text(self, ids: list[int], place: str) -> list[list[Spanned]]:
        bos, eos = self._tokenizer.named_id("bos_token"), self._tokenizer.named_id("eos_token")
        is_ended = eos is None or any(ids[-1:] == [self._tokenizer.whole_tokens.get(end)] for end in self._markers.ends)
        ids = ([bos] if self._tokenizer.adds_bos and bos is not None else []) + ids + ([] if is_ended else [eos])  # type: ignore[list-item]
        self._end_tokens.add(ids[-1])
        return self._windows(ids, place)

    def _windows(self, ids: list[int], place: str) -> list[list[Spanned]]:
        limit = self.options.max_seq_len
        if len(ids) < 2 or limit < 2:
            raise Lost("there is no token to predict")
        if len(ids) > limit:
            self.report.note(f"split into samples of max_seq_len={limit}", place)
        # Neighbours share one token, so that every token is predicted once.
        windows = (ids[start : start + limit] for start in range(0, len(ids) - 1, limit - 1))
        return [[Spanned(window, [Span(1, len(window), 1)])] for window in windows]

    def _fit_ids(self, example: Pretokenized, place: str) -> list[list[Spanned]]:
        if all(example.trained[1:]):
            return self._windows(example.ids, place)
        spans, start = [], 1
        for trained, run in groupby(example.trained[1:]):
            end = start + len(list(run))
            if trained:
                spans.append(Span(start, end, 1))
            start = end
        if not spans:
            raise Lost("no token is labelled")
        return [self._fit_chats([[Spanned(example.ids, spans)]], place)]

    def _fit_chats(self, sides: list[list[Spanned]], place: str) -> list[Spanned]:
        fitted = [[cut for sequence in side if (cut := self._cut(sequence))] for side in sides]
        if not all(fitted):
            raise Lost(self._too_long)
        if len(fitted) == 2 and [each.ids for each in fitted[0]] == [each.ids for each in fitted[1]]:
            raise Lost("its chosen and rejected answers are the same" + ("" if fitted == sides else " once cut"))
        if fitted != sides:
            self.report.cut_rows += 1
            self.report.note(f"cut at the end of a turn to fit max_seq_len={self.options.max_seq_len}", place)
        self._end_tokens.update(ids[span.end - 1] for side in fitted for ids, spans, _ in side for span in spans)
        if self.options.train_on == "all":
            return [side[-1]._replace(spans=[side[-1].spans[-1]._replace(start=1)]) for side in fitted]
        return [sequence for side in fitted for sequence in side]

    def _cut(self, sequence: Spanned) -> Spanned | None:
        if len(sequence.ids) <= self.options.max_seq_len:
            return sequence if sequence.spans else None
        spans = [span for span in sequence.spans if span.end <= self.options.max_seq_len]
        return Spanned(sequence.ids[: spans[-1].end], spans, sequence.rejected) if spans else None


@contextmanager
def _collecting_by_hand() -> Iterator[None]:
    """Turns automatic garbage collection off.

    Left to itself, the garbage collector walks through every list of tokens many times.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
