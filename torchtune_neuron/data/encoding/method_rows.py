"""Encoders for methods that need more than trained tokens: prompts, labelled answers, and pairs for reward models."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchtune_neuron.data.encoding.encoder import Encoder, Pending
from torchtune_neuron.data.encoding.fitting import LOWER_THE_CAP
from torchtune_neuron.data.encoding.report import Lost
from torchtune_neuron.data.encoding.store import Spanned
from torchtune_neuron.data.encoding.turns import Rendered, Span, is_empty
from torchtune_neuron.data.readers.error_cells import is_spreadsheet_error
from torchtune_neuron.data.readers.rows import BadRow, Row, Unreadable, require_utf8, require_value
from torchtune_neuron.data.shapes.cells import fields_of, is_missing
from torchtune_neuron.data.shapes.examples import Chat, Pair, Pretokenized
from torchtune_neuron.data.shapes.labels import as_verdict
from torchtune_neuron.forest.sample import Sample, before_padding
from torchtune_neuron.tokenizers.image_parts import content_parts, sources_of
from torchtune_neuron.tokenizers.template import Message

_MARK = "Zq7markZq7"


class PromptEncoder(Encoder):
    """Encodes a row's prompt, up to where its last answer would start, and keeps its columns for the rewards."""

    def _render(self, number: int, row: Row) -> Pending:
        (example, layout), (place, values, _) = self.shapes.load(row), row
        self.report.recognise(layout.description)
        columns = dict(values) if isinstance(values, dict) else {}
        prompt, last_answer = columns.pop("prompt", None), None
        example = example.chosen if isinstance(example, Pair) else example
        if isinstance(example, Pretokenized):
            self._require_known_ids(example.ids)
            text = None
        elif isinstance(example, str):
            self._renderer.refuse_image_tokens(example)
            opening = self._tokenizer.named_tokens["bos_token"] if self._tokenizer.adds_bos else ""
            prompt, text = example, opening + self._renderer.markers.without_bos(example)
        else:
            self.report.note_chat(example)
            is_started = ends_in_the_start_of_an_answer(example)
            if not is_started and example.messages and example.messages[-1]["role"] == "assistant":
                last_answer = example.messages.pop()["content"]
            if not any(message["content"].strip() for message in example.messages if message["role"] != "system"):
                raise Lost("the prompt is empty")
            self._renderer.refuse_typed_images(example)
            given = self.shapes.cell(values, layout, "prompt")
            prompt = given if isinstance(given, str) and not is_started else example.messages
            text = self._started_text(example) if is_started else self._prompt_text(example)
            if self.shapes.kind.for_rewards and (sources := sources_of(example.messages)):
                prompt = [with_parts(message) for message in example.messages]
                columns = without_bytes(columns) | {"images": [str(source.file()) for source in sources]}
        require_utf8(text or "")
        if self.shapes.kind.for_rewards:
            self._extras[number] = {"prompt": prompt, "columns": self._for_rewards(columns, last_answer)}
        return Pending(number, place, example, [] if text is None else [[Rendered(text, [])]])

    def _for_rewards(self, columns: dict[str, Any], last_answer: str | None) -> dict[str, Any]:
        """Returns a row's columns, with its reference answer as `answer`.

        An empty answer becomes None, which the built-in rewards do not score.
        """
        name = self.shapes.answer_column(columns)
        answer = require_value(name, columns.get(name)) if name else None
        if name is None and last_answer is None and isinstance(columns.get("reward_model"), dict):  # as verl writes it
            name, answer = "reward_model", columns["reward_model"].get("ground_truth")
        if _is_empty(answer):
            answer = None if _is_empty(last_answer) else last_answer
        if isinstance(answer, str) and is_spreadsheet_error(answer):
            raise BadRow(f"its answer is the spreadsheet error {answer.strip()}")
        if answer is not None:
            self.report.note_answer(str(answer) if isinstance(answer, str | int) else None)
        columns = {key: None if isinstance(value, Unreadable) else value for key, value in columns.items()}
        return columns if name is None and last_answer is None else columns | {"answer": answer}

    def _prompt_text(self, chat: Chat) -> str:
        answered = replace(chat, messages=[*chat.messages, {"role": "assistant", "content": "."}])
        if written := self._renderer.markers.as_written(answered):
            return written.text[: written.spans[0].start]
        self._renderer.markers.refuse_templated(chat)
        return self._renderer.prompt(chat)

    def _started_text(self, chat: Chat) -> str:
        """Renders the chat up to the end of its last message's text, so that the model continues that message."""
        self._renderer.markers.refuse_templated(chat)
        *earlier, last = chat.messages
        opening = self._renderer.prompt(replace(chat, messages=earlier))
        marked = [*earlier, last | {"content": last["content"] + _MARK}]
        text, found, _ = self._format.render(marked, chat.tools, variables=chat.variables).rpartition(_MARK)
        if not found or "tool_calls" in last or not text.endswith(start := last["content"].lstrip()):
            raise BadRow(
                "the prompt ends in an assistant message, which the chat template cannot leave open to be "
                "continued. End the prompt with a user message or a tool result"
            )
        if start.startswith("<think>") and "</think>" not in start:  # replaces any <think> that the template opens
            return re.sub(r"<think>\s*(</think>\s*)?$", "", opening) + start
        return text

    def _tokenize(self, batch: list[Pending]) -> Iterator[tuple[int, list[Spanned]]]:
        encoded = iter(self._tokenizer.encode_batch([pending.sides[0][0].text for pending in batch if pending.sides]))
        for row, place, example, _ in batch:
            ids = _before_last_answer(example) if isinstance(example, Pretokenized) else next(encoded).ids
            sequence, limit = self._placed(Spanned(ids, []), example), self.options.max_seq_len
            if 0 < len(ids) < limit:
                yield row, [_with_placeholder(sequence)]
            elif ids:
                advice = LOWER_THE_CAP if sequence.images else ""
                self.report.lose(f"the prompt leaves no room within max_seq_len={limit}{advice}", place)
            else:
                self.report.lose("the prompt is empty", place)


class LabelledEncoder(Encoder):
    """Makes one sample per answer, marked as rejected if the answer is bad. A pair gives two samples."""

    def _render(self, number: int, row: Row) -> Pending:
        (example, layout), place = self.shapes.load(row), row.place
        if isinstance(example, Pair):
            chats = list(zip(example, (True, False), strict=True))
        elif isinstance(example, Chat) and (label := example.label):
            if (is_good := as_verdict(label.value)) is None:
                raise BadRow(f"'{label.column}' must be true or false, not {str(label.value)[:40]!r}")
            chats = [(example, is_good)]
        else:
            raise BadRow(f"KTO needs a 'label' of true or false, or a pair, but this is {layout.description}")
        self.report.recognise(layout.description)
        self._renderer.template_limits.turn_thinking_on([chat for chat, _ in chats])
        notes: set[str] = set()
        sides: list[list[Rendered]] = [[], []]
        for chat, is_good in chats:
            side = 0 if is_good else 1
            sides[side] = self._render_chat(chat, notes)
            require_utf8(sides[side][-1].text)
            if is_good:
                self._note_answers(chat)
        for note in sorted(notes):
            self.report.note(note, place)
        return Pending(number, place, example, sides)

    def _samples(self, sides: list[list[Spanned]], place: str) -> list[list[Spanned]]:
        return [self._fitter.fit_chats([side], self.report, place) for side in sides if side]


class ScoredEncoder(Encoder):
    """Keeps both chats of a pair whole, as the template writes them. A reward model reads the last token of each."""

    def _render(self, number: int, row: Row) -> Pending:
        pending = super()._render(number, row)
        margin = None if "margin" in self.shapes.ignored else fields_of(row.values).get("margin")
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
        chosen, rejected = (side._replace(ids=before_padding(side.ids, self._format.padding)) for (side,) in sides)
        if max(len(chosen.ids), len(rejected.ids)) >= self.options.max_seq_len:
            raise Lost(f"the pair does not fit within max_seq_len={self.options.max_seq_len}")
        if chosen.ids == rejected.ids:
            raise Lost("its chosen and rejected answers are the same")
        self._fitter.end_tokens.update((chosen.ids[-1], rejected.ids[-1]))
        return [[_with_placeholder(chosen), _with_placeholder(rejected)]]


ENCODERS: dict[str, type[Encoder]] = {  # by `Method.rows`
    "chats": Encoder,
    "chats or pairs": Encoder,
    "pairs": Encoder,
    "pairs with prompts": Encoder,
    "scored pairs": ScoredEncoder,
    "labelled": LabelledEncoder,
    "prompts": PromptEncoder,
    "questions": PromptEncoder,
}


def with_prompt_targets(sample: Sample) -> Sample:
    """Makes every token of a pair's chosen chat a target, and marks the answers' tokens with `is_answer`."""
    sequences = [replace(sequence, values={"is_answer": 1.0}) for sequence in sample.sequences]
    place = max(index for index, sequence in enumerate(sequences) if not sequence.rejected)
    weights = sequences[place].weights.copy()
    answers = weights[1 : len(sequences[place].inputs) + 1]
    is_answer, answers[answers == 0] = answers != 0, 1
    for placed in sequences[place].images:  # no model can predict an image's tokens
        weights[placed.at[0] : placed.at[-1] + 1] = 0
    is_answer = is_answer[answers != 0]
    sequences[place] = replace(sequences[place], weights=weights, values={"is_answer": is_answer})
    return replace(sample, sequences=sequences)


def _is_empty(answer: Any) -> bool:
    return is_missing(answer) or (isinstance(answer, str) and not answer.strip())


def ends_in_the_start_of_an_answer(chat: Chat) -> bool:
    """Whether a chat's last message is the assistant's, and is part of the prompt."""
    if not chat.messages or (last := chat.messages[-1])["role"] != "assistant":
        return False
    return chat.context == len(chat.messages) and not is_empty(last)


def _with_placeholder(sequence: Spanned) -> Spanned:
    """Appends a dummy target, which marks the last token as the position whose output is read."""
    end = len(sequence.ids)
    return sequence._replace(ids=[*sequence.ids, 0], spans=[Span(end, end + 1, 1)])


def with_parts(message: Message) -> Message:
    """Returns a message in the form that reward functions get: as parts, of which each image's names its file."""
    if "images" not in message:
        return message
    files = (str(source.file()) for source in message["images"])
    parts = [part | {"image": next(files)} if part["type"] == "image" else part for part in content_parts(message)]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def without_bytes(value: Any) -> Any:
    """Removes the encoded images from a row's columns, which would otherwise be stored with every sample."""
    if isinstance(value, dict):
        return {key: without_bytes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_bytes, value))
    return None if isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:image/")) else value


def _before_last_answer(example: Pretokenized) -> list[int]:
    starts = [at for at in range(2, len(example.ids)) if example.trained[at] and not example.trained[at - 1]]
    return example.ids[: starts[-1]] if starts else example.ids
