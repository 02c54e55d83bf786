"""Renders one chat or text as the characters to tokenize, and refuses a chat that would not be trained as it is."""

from collections.abc import Callable

from torchtune_neuron.data.encoding.omissions import USE_CHATML, TemplateLimits
from torchtune_neuron.data.encoding.report import Lost
from torchtune_neuron.data.encoding.templated import Markers
from torchtune_neuron.data.encoding.turns import (
    Rendered,
    is_empty,
    render_chat,
    render_turns,
    trained_turns,
    with_breaks,
)
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.examples import Chat
from torchtune_neuron.data.shapes.marks import LeftOut
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.base import any_of
from torchtune_neuron.tokenizers.template import TemplateRefusal


class Renderer:
    """Methods that take `notes` add to it whatever the user should be warned of about a row that is kept."""

    def __init__(self, chat_format: ChatFormat, train_on: str, ignore_override: Callable[[str], str]) -> None:
        """`ignore_override` returns the override that ignores a column or a message key."""
        self._format, self._tokenizer = chat_format, chat_format.tokenizer
        self._train_on, self._ignore_override = train_on, ignore_override
        self.markers = Markers(chat_format)
        self.template_limits = TemplateLimits(chat_format, ignore_override, train_on == "last")
        self._special_text = any_of(self._tokenizer.special_tokens)
        processor = chat_format.image_processor
        self._image_tokens = (processor.placeholder, processor.feature_token) if processor else ()

    def text(self, text: str, notes: set[str]) -> Rendered:
        """Prepares plain text for tokenizing.

        BOS and EOS are removed here and added once, as ids, later. A final end-of-turn token is kept in place of EOS.
        """
        text = self.markers.without_bos(text) if self._tokenizer.adds_bos else text
        body = self.markers.without_end(text)
        if not body.strip():
            raise Lost("the text is empty")
        self.refuse_image_tokens(body)
        self._note_special_text(body, notes)
        return Rendered(body + next(filter(text[len(body) :].startswith, self.markers.ends), ""), [])

    def chat(self, chat: Chat, notes: set[str]) -> list[Rendered]:
        """Returns the chat's texts, with the spans to train. Raises `Lost` or `LeftOut` if there are none."""
        self.refuse_typed_images(chat)
        if (written := self.markers.as_written(chat)) is None:
            self.markers.refuse_templated(chat)
        chat = self.markers.without_ends(chat)
        answers = trained_turns(chat, last_only=self._train_on == "last")
        turns = [index for index in answers if not is_empty(chat.messages[index])]
        if not answers and any(turn.get("weight") == 0 for turn in chat.messages if turn["role"] == "assistant"):
            raise LeftOut("every answer is marked as untrained")
        if not turns:
            raise Lost("the answer is empty" if answers else "there is no assistant message after the prompt")
        if written:
            notes.add("the prompt is already templated, and is used unchanged")
            return [written]
        if len(turns) < len(answers):
            notes.add("an empty answer is not trained")
        if any(message["role"] == "user" and is_empty(message) for message in chat.messages):
            notes.add("a user's message is empty")
        self._require_consistent_marks(chat, turns)
        texts = self._render_whole(chat, turns)
        if self._spells_out_framing(chat, turns, notes):
            return [*map(with_breaks, render_turns(self.markers.with_framing_as_text(chat), turns, self._format))]
        return texts

    def prompt(self, chat: Chat) -> str:
        """Returns the text of a chat that has no answer yet. Raises if the template leaves any of it out."""
        return self._render_whole(chat, [])[0].text

    def refuse_typed_images(self, chat: Chat) -> None:
        if self._image_tokens:
            self.refuse_image_tokens(str([chat.messages, chat.tools, chat.variables]))

    def refuse_image_tokens(self, text: str) -> None:
        """Refuses text that spells out a token that stands for an image, since it would have no features."""
        for token in self._image_tokens:
            if token in text:
                raise BadRow(
                    f"the text contains {token}, which stands for an image that is not there. Remove it. To place an "
                    'image, use a part {"type": "image"}, or <image> with a column of images'
                )

    def _render_whole(self, chat: Chat, turns: list[int]) -> list[Rendered]:
        try:
            if turns:
                texts = render_turns(chat, turns, self._format)
            else:
                texts = [Rendered(render_chat(chat, chat.messages, self._format, prompt=True), [])]
        except TemplateRefusal as refusal:
            if chat.tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in chat.messages):
                raise BadRow(
                    f"{str(refusal).rstrip('.')}. The template may not support this use of tools. {USE_CHATML}"
                ) from None
            raise
        if lost := self.template_limits.check(chat, turns, texts):
            raise Lost(f"the chat template leaves out {lost}. chat_template=chatml writes it")
        return texts

    def _require_consistent_marks(self, chat: Chat, turns: list[int]) -> None:
        """Refuses a message whose loss weight contradicts `train_on`."""
        trains_all, last_weight = self._train_on == "all", chat.messages[turns[-1]].get("weight", 1)
        for index, message in enumerate(chat.messages[: turns[-1] + 1]):
            if "weight_keys" not in message:
                continue
            weight = message["weight"]
            if trains_all and weight != last_weight:
                problem = "train_on=all trains every token alike. Set the dataset's train_on to assistant"
            elif not trains_all and weight and message["role"] != "assistant":
                problem = (
                    f"the {message['role']}'s messages are trained only with train_on=all. Set that on the dataset"
                )
            else:
                continue
            key = message["weight_keys"][0]
            raise BadRow(
                f"'{key}' gives message {index + 1} a weight of {weight:g}, but {problem}, or ignore the key with "
                f"{self._ignore_override(key)}"
            )

    def _spells_out_framing(self, chat: Chat, turns: list[int], notes: set[str]) -> bool:
        """Whether a trained answer spells out a token that delimits turns. Other special tokens go into `notes`."""
        found = False
        for index, message in enumerate(chat.messages):
            text = message["content"] if len(message) == 2 else " ".join(map(str, message.values()))
            if framing := self.markers.framing.search(text):
                if self._train_on == "all" and index < turns[-1]:
                    raise BadRow(
                        f"message {index + 1} contains {framing[0]}, which train_on=all would train as that token. "
                        "Remove it, or train only the answers"
                    )
                if index in turns:
                    found, text = True, self.markers.framing.sub("", text)
            self._note_special_text(text, notes)
        return found

    def _note_special_text(self, text: str, notes: set[str]) -> None:
        if found := self._special_text.search(text):
            notes.add(f"the text contains {found.group()}, which becomes that special token")
