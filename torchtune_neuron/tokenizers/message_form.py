"""The forms in which a chat template wants reasoning and a tool's result. They are found by trying each."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

Message = dict[str, Any]
Render = Callable[[list[Message]], str]

_MARK = "Zq7markZq7"
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
# Messages to try a template with
QUESTION: Message = {"role": "user", "content": "Hello"}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class ObjectResult(str):
    """A tool's result that a row gave as an object or a list, written as JSON."""

    _value: Any  # the sandbox hides such a name

    @classmethod
    def of(cls, value: Any, text: str) -> Self:
        result = cls(text)
        result._value = value
        return result


class ReasoningForm(NamedTuple):
    key: str | None = "reasoning_content"  # None for a block of the content, as Ministral 3 reads it

    def apply(self, message: Message) -> Message:
        if not (reasoning := message.get("reasoning_content")):
            return message
        if self.key:
            return message | {self.key: reasoning}
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        return message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


def find_reasoning_form(render: Render, refusal: type[Exception]) -> ReasoningForm:
    """The first form in which `render` writes reasoning. The usual one, if there is none."""
    answer = {"role": "assistant", "content": "Hi", "reasoning_content": _MARK, "thinking": _MARK}
    for form in map(ReasoningForm, ("reasoning_content", "reasoning", "thought", None)):
        with suppress(refusal):
            text = render([QUESTION, form.apply(answer)])
            if _MARK in text and f'"{_MARK}"' not in text and f"'{_MARK}'" not in text:  # not the printed block
                return form
    return ReasoningForm()


class ResultForm(NamedTuple):
    role: str = "tool"
    as_object: bool = False  # for a template that writes every result as JSON, so that text would be encoded twice
    in_the_call: bool = False  # for one that reads `tool_responses` in the message that made the call

    def apply(self, messages: list[Message]) -> list[Message]:
        formed: list[Message] = []
        for message in messages:
            host = formed[-1] if self.in_the_call and formed and formed[-1]["role"] == "assistant" else {}
            if host and "tool_responses" in message:
                formed[-1] = host | {"tool_responses": host.get("tool_responses", []) + message["tool_responses"]}
            elif "tool_responses" in host and not host["content"] and _is_plain_answer(message):
                formed[-1] = host | {"content": message["content"]}
            elif message["role"] == "tool":
                content = message["content"]
                is_object = self.as_object and isinstance(content, ObjectResult)
                formed.append(message | {"role": self.role, "content": content._value if is_object else content})
            else:
                formed.append(message)
        return formed


def find_result_form(render: Render, source: str, refusal: type[Exception]) -> ResultForm:
    """The first form in which `render` writes a tool's result once. The usual one, if there is none."""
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
