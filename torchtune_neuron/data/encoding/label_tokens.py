"""Tokenizes class labels as training tokenizes an answer, once for all prompts.

An answer's tokens depend on how its prompt opens the assistant's turn. A template that can think has several openings,
and after some of them a label starts with an empty reasoning block.
"""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from torchtune_neuron.data.encoding.answer_tokens import encode_answers
from torchtune_neuron.data.encoding.class_labels import MOST_LABELS
from torchtune_neuron.data.encoding.rendering import Renderer
from torchtune_neuron.data.encoding.report import Lost
from torchtune_neuron.data.readers.rows import BadRow, require_utf8
from torchtune_neuron.data.shapes.examples import Chat
from torchtune_neuron.data.shapes.spellings import THINKING_SWITCHES
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.template import TemplateRefusal
from torchtune_neuron.utils.errors import UserError

_QUESTIONS = ("Hello", "Why?")  # they end differently, so their prompts share only the template's own ending
_PROMPT_END = 256  # tokens, which hold any template's opening of a turn
_LONGEST_LABEL = 1000  # characters


class LabelTokens:
    def __init__(self, chat_format: ChatFormat, labels: Any) -> None:
        """Raises `UserError` unless `labels` is a list of texts that the model can tell apart."""
        self.labels, self._decode = _checked(labels), chat_format.tokenizer.decode
        self._formats = {_opening(chat_format): chat_format}
        for switch in THINKING_SWITCHES:
            for is_on in (False, True):
                other = chat_format.with_defaults(None, {switch: is_on})
                self._formats.setdefault(_opening(other), other)
        self._answers = {_opening(chat_format): self._encode(chat_format)}

    @property
    def largest_token(self) -> int:
        return max(int(ids.max()) for answers in self._answers.values() for ids in answers)

    def after(self, prompt: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        """Returns each label's tokens as the answer to this prompt, with its end token."""
        end = _without_space(self._decode(list(map(int, prompt[-_PROMPT_END:]))))
        opening = max(filter(end.endswith, self._formats), key=len, default=None)
        if opening is None:
            raise UserError("Only a question, or a chat that ends with a user's message, can be classified.")
        if opening not in self._answers:
            self._answers[opening] = self._encode(self._formats[opening])
        return self._answers[opening]

    def _encode(self, chat_format: ChatFormat) -> list[np.ndarray]:
        renderer, texts = Renderer(chat_format, "last", str), []
        for label in self.labels:
            chat = Chat([{"role": "user", "content": _QUESTIONS[0]}, {"role": "assistant", "content": label}])
            try:
                require_utf8(label)
                texts += renderer.chat(chat, set())
            except (BadRow, Lost, TemplateRefusal) as problem:
                raise UserError(f"The label {label!r} cannot be an answer: {str(problem).rstrip('.')}.") from None
        found: dict[tuple[int, ...], str] = {}
        for label, (sequence,) in zip(self.labels, encode_answers(texts, chat_format.tokenizer, 1 << 30), strict=True):
            span = sequence.spans[-1]
            if (ids := tuple(sequence.ids[span.start : span.end])) in found:
                raise UserError(f"The labels {found[ids]!r} and {label!r} are the same to this model. Remove one.")
            found[ids] = label
        return [np.array(ids, np.int32) for ids in found]


def _checked(labels: Any) -> list[str]:
    if isinstance(labels, str | bytes | Mapping) or not hasattr(labels, "__iter__"):
        raise UserError(f"The labels must be a list of texts, not {type(labels).__name__}.")
    listed = list(labels)
    if not 2 <= len(listed) <= MOST_LABELS:
        raise UserError(f"Give from 2 to {MOST_LABELS:,} labels, not {len(listed):,}.")
    for label in listed:
        if not isinstance(label, str) or len(label) > _LONGEST_LABEL:
            raise UserError(
                f"A label is the text of an answer, of at most {_LONGEST_LABEL:,} characters, not {repr(label)[:80]}."
            )
    return list(map(str, listed))


def _opening(chat_format: ChatFormat) -> str:
    """Returns the text between a question and its answer, as it decodes, without white space."""
    tokenizer = chat_format.tokenizer
    prompts = (chat_format.render([{"role": "user", "content": text}], prompt=True) for text in _QUESTIONS)
    return commonprefix([_without_space(tokenizer.decode(tokenizer.encode(text)))[::-1] for text in prompts])[::-1]


def _without_space(text: str) -> str:
    return "".join(text.split())
