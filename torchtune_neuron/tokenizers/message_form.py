"""Finds how a chat template expects reasoning and tool results to be passed, by trying each known form."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

Message = dict[str, Any]
Render = Callable[[list[Message]], str]

_MARK = "Zq7markZq7"
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
# Messages for probing a template.
QUESTION: Message = {"role": "user", "content": "Hello"}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class ObjectResult(str):
    """The JSON text of a tool result that a row gave as an object or a list. It keeps the original value too."""

    _value: Any  # the sandbox hides names with a leading underscore from templates

    @classmethod
    def of(cls, value: Any, text: str) -> Self:
        result = cls(text)
        result._value = value
        return result


class ReasoningForm(NamedTuple):
    key: str | None = "reasoning_content"  # None means a content block, as in Ministral 3

    def apply(self, message: Message) -> Message:
        if not (reasoning := message.get("reasoning_content")):
            return message
        if self.key:
            return message | {self.key: reasoning}
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        return message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def find_reasoning_form(render: Render, refusal: type[Exception]) -> ReasoningForm:
    """Returns the first form with which `render` writes reasoning, or the usual form if none works."""
    answer = {"role": "assistant", "content": "Hi", "reasoning_content": _MARK, "thinking": _MARK}
    for form in map(ReasoningForm, ("reasoning_content", "reasoning", "thought", None)):
        with suppress(refusal):
            text = render([QUESTION, form.apply(answer)])
            # Quotes mean that the raw block was printed.
            if _MARK in text and f'"{_MARK}"' not in text and f"'{_MARK}'" not in text:
                return form
    return ReasoningForm()


class ResultForm(NamedTuple):
    role: str = "tool"
    as_object: bool = False  # for a template that writes every result as JSON, which would encode JSON text twice
    in_the_call: bool = False  # for a template that reads `tool_responses` in the message that made the call

    def apply(self, messages: list[Message]) -> list[Message]:
        formed: list[Message] = []
        for message in messages:
            caller = formed[-1] if self.in_the_call and formed and formed[-1]["role"] == "assistant" else {}
            if caller and "tool_responses" in message:
                formed[-1] = caller | {"tool_responses": caller.get("tool_responses", []) + message["tool_responses"]}
            elif "tool_responses" in caller and not caller["content"] and _is_plain_answer(message):
                formed[-1] = caller | {"content": message["content"]}
            elif message["role"] == "tool":
                content = message["content"]
                is_object = self.as_object and isinstance(content, ObjectResult)
                formed.append(message | {"role": self.role, "content": content._value if is_object else content})
            else:
                formed.append(message)
        return formed


def find_result_form(render: Render, source: str, refusal: type[Exception]) -> ResultForm:
    """Returns the first form with which `render` writes a tool result unescaped, or the usual form if none works."""
    content = ObjectResult.of({_MARK: 1}, f'{{"{_MARK}": 1}}')
    result = {"role": "tool", "content": content, "tool_call_id": _CALL["id"], "name": "f"}
    in_the_call = "tool_responses" in source
    for role in ("tool", "environment", "ipython", "observation", "function"):
        for form in (ResultForm(role, as_object, in_the_call) for as_object in (False, True)):
            with suppress(refusal):
                if content in render(form.apply([QUESTION, CALLING, result])):
                    return form
    return ResultForm(in_the_call=in_the_call)


def _is_plain_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message.keys() & {"tool_calls", "reasoning_content"}
