"""Rows for the methods that need more than trained tokens: prompts, labelled answers, and pairs to be scored whole."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchtune_neuron.data.cells import as_truth, is_missing
from torchtune_neuron.data.encoding import Encoder, Lost, Pending
from torchtune_neuron.data.rows import BadRow, require_utf8
from torchtune_neuron.data.sample import Sample
from torchtune_neuron.data.shapes import Chat, Pair, Pretokenized
from torchtune_neuron.data.store import Spanned
from torchtune_neuron.data.turns import Rendered, Span

_NUMBERED_TRUTHS = {"0": False, "0.0": False, "1": True, "1.0": True}


class PromptEncoder(Encoder):
    """Keeps a row up to where its last answer would start, and its columns for the rewards."""

    def _render(self, number: int, place: str, values: Any) -> Pending:
        example, layout = self.shapes.read(values)
        self.report.recognise(layout.description.replace("ignored", "other"))
        columns = dict(values) if isinstance(values, dict) else {}
        prompt, answer = columns.pop("prompt", None), self.shapes.answer_in(columns)
        example = example.chosen if isinstance(example, Pair) else example
        if isinstance(example, Pretokenized):
            self._require_known_ids(example.ids)
            text = None
        elif isinstance(example, str):
            opening = self._tokenizer.named_tokens["bos_token"] if self._tokenizer.adds_bos else ""
            prompt, text = example, opening + self._markers.without_bos(example)
        else:
            self.report.note_chat(example)
            if example.messages and example.messages[-1]["role"] == "assistant":
                said = example.messages.pop()["content"]
                answer = said if answer is None else answer
            if not any(message["content"].strip() for message in example.messages if message["role"] != "system"):
                raise Lost("the prompt is empty")
            given = self.shapes.cell(values, layout, "prompt")
            prompt = given if isinstance(given, str) else example.messages
            text = self._prompt_text(example)
        require_utf8(text or "")
        self._extras[number] = {"prompt": prompt, "columns": ({} if answer is None else {"answer": answer}) | columns}
        return Pending(number, place, example, [] if text is None else [[Rendered(text, [])]])

    def _prompt_text(self, chat: Chat) -> str:
        answered = replace(chat, messages=[*chat.messages, {"role": "assistant", "content": "."}])
        if written := self._markers.as_written(answered):
            return written.text[: written.spans[0].start]
        self._markers.refuse_templated(chat)
        return self._format.render(chat.messages, chat.tools, prompt=True, variables=chat.variables)

    def _tokenize(self, batch: list[Pending]) -> Iterator[tuple[int, list[Spanned]]]:
        encoded = iter(self._tokenizer.encode_batch([each.sides[0][0].text for each in batch if each.sides]))
        for row, place, example, _ in batch:
            ids = _before_last_answer(example) if isinstance(example, Pretokenized) else next(encoded).ids
            if 0 < len(ids) < self.options.max_seq_len:
                yield row, [_with_placeholder(ids)]
            else:
                limit = self.options.max_seq_len
                self.report.lose(
                    f"the prompt leaves no room within max_seq_len={limit}" if ids else "it is empty", place
                )


class LabelledEncoder(Encoder):
    """Makes a sample of each answer, marked as rejected if it is bad. A pair gives two."""

    def _render(self, number: int, place: str, values: Any) -> Pending:
        example, layout = self.shapes.read(values)
        if isinstance(example, Pair):
            chats = list(zip(example, (True, False), strict=True))
        elif isinstance(example, Chat) and "label" in layout.columns:
            label = self.shapes.cell(values, layout, "label")
            if (is_good := _NUMBERED_TRUTHS.get(str(label).strip(), as_truth(label))) is None:
                raise BadRow(f"'{layout.columns['label']}' must be true or false, not {str(label)[:40]!r}")
            chats = [(example, is_good)]
        else:
            raise BadRow(f"KTO needs a 'label' of true or false, or a pair, but this is {layout.description}")
        self.report.recognise(layout.description)
        notes: set[str] = set()
        sides: list[list[Rendered]] = [[], []]
        for chat, is_good in chats:
            chat.label = None
            sides[not is_good] = self._render_chat(chat, notes)
            require_utf8(sides[not is_good][-1].text)
        for note in sorted(notes):
            self.report.note(note, place)
        return Pending(number, place, example, sides)

    def _samples(self, sides: list[list[Spanned]], place: str) -> list[list[Spanned]]:
        return [self._fit_chats([side], place) for side in sides if side]


class ScoredEncoder(Encoder):
    """Keeps both chats of a pair whole, as the template writes them. A reward model reads the last token of each."""

    def _render(self, number: int, place: str, values: Any) -> Pending:
        pending = super()._render(number, place, values)
        margin = next((value for name, value in values.items() if name.strip().lower() == "margin"), None)
        try:
            margin = 0.0 if is_missing(margin) or margin == "" else float(margin)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            margin = math.nan
        if not math.isfinite(margin):
            raise BadRow("'margin' must be a number")
        self._extras[number] = {"values": {"margin": margin}}
        return pending

    def _render_chat(self, chat: Chat, notes: set[str]) -> list[Rendered]:
        super()._render_chat(chat, notes)  # for its checks
        return [Rendered(self._format.render(chat.messages, chat.tools, variables=chat.variables), [])]

    def _samples(self, sides: list[list[Spanned]], place: str) -> list[list[Spanned]]:
        (chosen,), (rejected,) = sides
        if max(len(chosen.ids), len(rejected.ids)) >= self.options.max_seq_len:
            raise Lost(f"the pair does not fit within max_seq_len={self.options.max_seq_len}")
        if chosen.ids == rejected.ids:
            raise Lost("its chosen and rejected answers are the same")
        self._end_tokens.update(each.ids[-1] for each in (chosen, rejected))
        return [[_with_placeholder(chosen.ids), _with_placeholder(rejected.ids)._replace(rejected=True)]]


ENCODERS: dict[str, type[Encoder]] = {
    "prompts": PromptEncoder,
    "questions": PromptEncoder,
    "labelled": LabelledEncoder,
    "scored": ScoredEncoder,
}


def with_prompt_targets(sample: Sample) -> Sample:
    """Makes every token of a pair's chosen chat a target, and tells its answers by the value `is_answer`."""
    sequences = [replace(each, values={"is_answer": 1.0}) for each in sample.sequences]
    place = max(index for index, each in enumerate(sequences) if not each.rejected)
    weights = sequences[place].weights.copy()
    answers = weights[1 : len(sequences[place].inputs) + 1]
    is_answer, answers[answers == 0] = answers != 0, 1
    sequences[place] = replace(sequences[place], weights=weights, values={"is_answer": is_answer})
    return replace(sample, sequences=sequences)


def _with_placeholder(ids: list[int]) -> Spanned:
    """Appends a target that only marks the last token's slot as one to read."""
    return Spanned([*ids, 0], [Span(len(ids), len(ids) + 1, 1)])


def _before_last_answer(example: Pretokenized) -> list[int]:
    starts = [at for at in range(2, len(example.ids)) if example.trained[at] and not example.trained[at - 1]]
    return example.ids[: starts[-1]] if starts else example.ids
