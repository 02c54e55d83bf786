"""Builds a request's prompt as training does, except that a special token which a client types stays text."""

import re
import secrets
from itertools import groupby
from typing import Any

import jinja2

from torchtune_neuron.data.encoding.placing import place_images
from torchtune_neuron.data.encoding.rendering import Renderer
from torchtune_neuron.data.encoding.report import Lost
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes.examples import Chat
from torchtune_neuron.data.shapes.messages import read_messages
from torchtune_neuron.data.shapes.spellings import THINKING_SWITCHES
from torchtune_neuron.data.shapes.tools import read_tools
from torchtune_neuron.generation.answering import Prompt
from torchtune_neuron.images import ImageSource
from torchtune_neuron.serving import limits
from torchtune_neuron.serving.protocol import ChatRequest, read_json
from torchtune_neuron.serving.refusal import Refusal
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.base import any_of
from torchtune_neuron.tokenizers.image_parts import IMAGE_MARK
from torchtune_neuron.tokenizers.template import Message
from torchtune_neuron.utils.errors import UserError

_NOT_VARIABLES = ("messages", "tools", "add_generation_prompt")
_TRAINING_REMEDY = re.compile(r"\. (Set )?chat_template=chatml.*")


class Prompts:
    def __init__(self, chat_format: ChatFormat, context: int) -> None:
        self._format, self._context = chat_format, context
        self._renderer = Renderer(chat_format, "assistant", lambda key: f"a request without {key}")
        self._code = _code_of(chat_format)
        self._break = f"Zq7{secrets.token_hex(8)}Zq7"  # no client can type it
        tokenizer, processor = chat_format.tokenizer, chat_format.image_processor
        for_images = {processor.placeholder, processor.feature_token} if processor else set()
        framing = set(filter(self._renderer.markers.framing.fullmatch, tokenizer.whole_tokens)) | for_images
        # An earlier answer keeps the tokens around its reasoning and calls, as in training.
        self._in_answers = any_of(framing)
        self._elsewhere = any_of(text for text in tokenizer.special_tokens | framing if len(text) > 1)

    def build(self, request: ChatRequest, tools: list[Any] | None) -> Prompt:
        try:
            chat = self._chat(request, tools)
            text = self._renderer.prompt(chat)
            self._require_names(chat, text)
            ids = self._encode(text)
            return Prompt(ids, place_images(ids, self._format.images_of(chat.messages), self._format))
        except (BadRow, Lost, UserError) as problem:
            message = str(problem).rstrip(".").replace("the row's", "the request's")
            message = _TRAINING_REMEDY.sub(
                ". Use another model, or finetune this one with chat_template=chatml", message
            )
            raise Refusal(f"{message[:1].upper()}{message[1:]}.", "messages") from None

    def _chat(self, request: ChatRequest, tools: list[Any] | None) -> Chat:
        given = [message.model_dump(exclude_none=True) for message in request.messages]
        _require_a_result_for_each_call(given)
        urls = [[part["image_url"]["url"] for part in message["content"] if "image_url" in part] for message in given]
        if sum(map(len, urls)) > limits.IMAGES:
            raise Refusal(f"The request has more than the limit of {limits.IMAGES} images.", "messages")
        for message in given:
            if any(IMAGE_MARK in part.get("text", "") for part in message["content"]):
                raise Refusal("A message has the code point U+FDD0, which is not a character. Remove it.", "messages")
            message["content"] = "".join(part.get("text", IMAGE_MARK) for part in message["content"])
            for call in message.get("tool_calls", ()):
                what = f"`arguments` in the call of {call['function']['name']}"
                if not isinstance(read_json(call["function"]["arguments"] or "{}", what), dict):
                    raise Refusal(f"{what} must be a JSON object.", "messages")
        self._require_length(sum(len(message["content"]) for message in given))
        messages = [
            self._as_text(message, self._in_answers if message["role"] == "assistant" else self._elsewhere)
            for message in read_messages(given, "messages")
        ]
        for message, own in zip(
            (each for each in messages if IMAGE_MARK in each["content"]), filter(None, urls), strict=True
        ):
            self._format.require_image_processor()
            message["images"] = tuple(map(ImageSource.from_data_url, own))
        tools, variables = self._as_text([read_tools(tools), self._variables(request)], self._elsewhere)
        return Chat(messages, tools, variables=variables)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        """Returns the chat template's variables. One that the template does not read is refused."""
        variables: dict[str, Any] = dict(request.chat_template_kwargs)
        for name in variables:
            if name in _NOT_VARIABLES or name in self._format.tokenizer.named_tokens or not self._reads(name):
                raise Refusal(f"This model's chat template has no option {name!r}.", "chat_template_kwargs")
        if not (effort := request.reasoning_effort):
            return variables
        switches = [name for name in THINKING_SWITCHES if self._reads(name)]
        if effort == "none" and switches:
            return dict.fromkeys(switches, False) | variables
        if self._reads("reasoning_effort"):
            return {"reasoning_effort": effort} | variables
        remedy = "Only 'none' can be set, which turns reasoning off" if switches else "Leave it out"
        raise Refusal(f"This model's chat template has no levels of reasoning_effort. {remedy}.", "reasoning_effort")

    def _reads(self, name: str) -> bool:
        return bool(re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", self._code)) and name.isidentifier()

    def _require_names(self, chat: Chat, text: str) -> None:
        def unnamed(message: Message) -> Message:
            return {key: value for key, value in message.items() if key != "name" or message["role"] == "tool"}

        if (messages := list(map(unnamed, chat.messages))) == chat.messages:
            return
        if text == self._format.render(messages, chat.tools, prompt=True, variables=chat.variables):
            raise Refusal("This model's chat template does not write a message's name. Put it in the text.", "messages")

    def _as_text(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Puts a break into each of `tokens` that a value spells out. A value without any stays the same object."""
        if isinstance(value, str):
            while tokens.search(value):  # tokens can overlap
                value = tokens.sub(lambda found: found[0][0] + self._break + found[0][1:], value)
        elif isinstance(value, list):
            return [self._as_text(item, tokens) for item in value]
        elif isinstance(value, dict):
            changed = {self._as_text(key, tokens): self._as_text(item, tokens) for key, item in value.items()}
            return value if changed == value else changed
        return value

    def _encode(self, text: str) -> list[int]:
        first, *others = pieces = text.split(self._break)
        self._require_length(sum(map(len, pieces)))
        ids = self._format.tokenizer.encode(first)
        if len(others) >= self._context:
            raise self._too_long(f"more than {len(others):,} tokens")
        for piece in others:
            ids += self._format.tokenizer.encode_continuation(piece)
        if len(ids) >= self._context:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids

    def _require_length(self, characters: int) -> None:
        if characters > limits.CHARACTERS_PER_TOKEN * self._context:
            raise self._too_long(f"{characters:,} characters")

    def _too_long(self, length: str) -> Refusal:
        message = f"The prompt has {length}, and leaves no room in the model's context of {self._context:,} tokens."
        return Refusal(message, "messages", code="context_length_exceeded")


def _require_a_result_for_each_call(messages: list[Message]) -> None:
    """Most templates write no ids, so with a result missing, the others would seem to answer the wrong calls."""
    for are_results, run in groupby(range(len(messages)), lambda index: messages[index]["role"] == "tool"):
        if not are_results:
            continue
        first, *_ = places = list(run)
        asked = [call["id"] for call in messages[first - 1].get("tool_calls", ())] if first else []
        answered = [messages[place]["tool_call_id"] for place in places]
        if sorted(asked) != sorted(answered):
            raise Refusal(
                f"The results from messages.{first} on answer the calls {answered!r:.200}, but the message before "
                f"them makes the calls {asked!r:.200}. Send one result for each call, with its tool_call_id.",
                "messages",
            )


def _code_of(chat_format: ChatFormat) -> str:
    """Returns the names and operators in a format's templates, without their text and their strings."""
    tokens = jinja2.Environment().lex("".join(chat_format.exported_templates().values()))
    return "".join(
        text for _, kind, text in tokens if kind in ("name", "operator", "whitespace", "block_end", "variable_end")
    )
