"""Finds what a row holds and its chat template does not write.

A template may drop the text and the reasoning of earlier turns, as it does at inference.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from torchtune_neuron.data.encoding.turns import Rendered, render_chat, render_turns, trained_turns
from torchtune_neuron.data.readers.rows import BadRow
from torchtune_neuron.data.shapes import spellings
from torchtune_neuron.data.shapes.cells import as_truth
from torchtune_neuron.data.shapes.examples import Chat
from torchtune_neuron.data.shapes.messages import split_reasoning
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.message_form import CALLING, QUESTION
from torchtune_neuron.tokenizers.template import Message, TemplateRefusal

CHATML_CAN = "Set chat_template=chatml, which can"

_MARK = "Zq7markZq7"
_TOOL = {"name": _MARK, "description": _MARK, "parameters": {"type": "object", "properties": {}}}


class TemplateLimits:
    def __init__(self, chat_format: ChatFormat, ignoring: Callable[[str], str], last_only: bool) -> None:
        """`ignoring` gives the setting that ignores a column or a key."""
        self._format, self._ignoring, self._last_only = chat_format, ignoring, last_only
        self._found: dict[Hashable, bool] = {}

    def turn_thinking_on(self, chats: Sequence[Chat]) -> None:
        """Where thinking is off by default, turns it on for the chats of a row that has reasoning to train."""
        answers = (chat.messages[index] for chat in chats for index in trained_turns(chat, self._last_only))
        if any(split_reasoning(answer)[0] for answer in answers) and (switch := self._thinking_switch):
            for chat in chats:
                if switch not in self._format.variables:
                    chat.variables = {switch: True} | (chat.variables or {})

    def check(self, chat: Chat, turns: list[int], texts: list[Rendered]) -> str | None:
        """Refuses a chat whose tools, reasoning or keys are not written. Returns which text is not, if any.

        Without `turns`, the chat is a prompt.
        """
        spans = (each.text[start:end] for each in texts for start, end, _ in each.spans)
        answers, everything = dict(zip(turns, spans, strict=True)), _Text("".join(each.text for each in texts))
        end = turns[-1] if turns else len(chat.messages)
        lost = None
        for index, message in enumerate(chat.messages[: end + 1]):
            written = _Text(answers[index]) if index in answers else everything
            reasoning, content = split_reasoning(message)
            if index in answers and not written.holds(reasoning):
                raise self._no_reasoning(chat)
            if "tool_calls" in message and not self._writes_calls(chat, index, answers.get(index)):
                raise BadRow(f"the chat template cannot write the tool calls of message {index + 1}. {CHATML_CAN}")
            if len(message) > 2:
                self._require_keys(chat, index, written)
            if message["role"] == "tool":
                if not self._once("results", self._writes_text, chat, index):
                    raise BadRow(f"the chat template cannot write a tool's result. {CHATML_CAN}")
            elif index == 0 and message["role"] == "system":
                if content.strip() and not self._once(("system", not chat.tools), self._writes_text, chat, index):
                    lost = "the system prompt"
            elif not written.holds(content) and (index in answers or not self._writes_text(chat, index)):
                lost = "the text beside a tool call" if "tool_calls" in message else f"the {message['role']}'s text"
        if chat.tools and not self._once(("tools", chat.messages[0]["role"]), self._writes_tools, chat, end):
            raise BadRow(
                f"the chat template cannot write its list of tools. {CHATML_CAN}, or ignore the list with "
                f"{self._ignoring('tools')}"
            )
        if (chat.variables or {}).get("documents") and not self._once("documents", self._writes_documents, chat, end):
            raise BadRow(
                "the chat template does not write 'documents'. Put their text into the prompt, choose a template that "
                f"reads them, or ignore them with {self._ignoring('documents')}"
            )
        return lost

    @cached_property
    def _thinking_switch(self) -> str | None:
        """The variable without which the template writes no reasoning."""
        answer = {"role": "assistant", "content": "Hi", "reasoning_content": _MARK, "thinking": _MARK}

        def writes(message: Message, variables: dict[str, bool]) -> bool:
            try:
                return _MARK in render_turns(Chat([QUESTION, message], variables=variables), [1], self._format)[0].text
            except (BadRow, TemplateRefusal):
                return False

        for message in (answer, answer | CALLING):
            if writes(message, {}):
                return None
            for name in spellings.THINKING_SWITCHES:
                if writes(message, {name: True}):
                    return name
        return None

    def _no_reasoning(self, chat: Chat) -> BadRow:
        given = self._format.variables | (chat.variables or {})
        off = next((name for name in spellings.THINKING_SWITCHES if not given.get(name, True)), None)
        problem = f"it has reasoning, but {off} is false. Set it to true in chat_template_kwargs"
        problem = problem if off else f"the chat template cannot write its reasoning. {CHATML_CAN}"
        return BadRow(f"{problem}, or train the answers alone with {self._ignoring('reasoning')}")

    def _require_keys(self, chat: Chat, index: int, written: "_Text") -> None:
        message = chat.messages[index]
        for key in message:
            if not _has_meaning(key, message):
                continue
            if key in spellings.MEDIA_KEYS:
                problem = "and only text can be trained on"
            elif key in spellings.PARTLY_TRAINED_KEYS:
                problem = "which trains only part of a turn, and that is not supported"
            elif self._reads_key(chat, index, key, written):
                continue
            else:
                problem = "which the chat template does not read"
                if key in ("function_calls", "functions", "tools"):
                    problem += ". Give 'tool_calls' and a 'tools' column instead, which chat_template=chatml writes"
            raise BadRow(f"message {index + 1} has '{key}', {problem}. To ignore that key, set {self._ignoring(key)}")

    def _reads_key(self, chat: Chat, index: int, key: str, written: "_Text") -> bool:
        message = chat.messages[index]
        if key in spellings.TEXT_KEYS and isinstance(message[key], str) and written.holds(message[key]):
            return True
        without = {name: value for name, value in message.items() if name != key}
        return self._as_changed(chat, index, without) != self._as_changed(chat, index, message)

    def _writes_calls(self, chat: Chat, index: int, answer: str | None) -> bool:
        message = chat.messages[index]
        names = [call["function"]["name"] for call in message["tool_calls"]]
        if answer is None:
            return self._once(("calls", len(names)), self._writes_marked_calls, chat, index)
        for said in split_reasoning(message):  # which may name the tool too
            answer = answer.replace(said.strip(), "", 1)
        return all(answer.count(name) >= count for name, count in Counter(names).items())

    def _writes_marked_calls(self, chat: Chat, index: int) -> bool:
        message = chat.messages[index]
        calls = [call | {"function": call["function"] | {"name": _MARK}} for call in message["tool_calls"]]
        return (self._as_changed(chat, index, message | {"tool_calls": calls}) or "").count(_MARK) >= len(calls)

    def _writes_text(self, chat: Chat, index: int) -> bool:
        """Whether a message is written while it is among the latest. A template may edit its text."""
        message = {key: value for key, value in chat.messages[index].items() if key != "tool_responses"}
        return _MARK in (self._as_changed(chat, index, message | {"content": _MARK}) or "")

    def _writes_tools(self, chat: Chat, end: int) -> bool:
        marked = replace(chat, tools=[{"type": "function", "function": _TOOL}])
        return _MARK in render_chat(marked, chat.messages[:end], self._format, prompt=True)

    def _writes_documents(self, chat: Chat, end: int) -> bool:
        without = replace(chat, variables=(chat.variables or {}) | {"documents": None})
        return len({render_chat(each, chat.messages[:end], self._format, prompt=True) for each in (chat, without)}) > 1

    def _as_changed(self, chat: Chat, index: int, message: Message) -> str | None:
        """The chat with another message at `index`, through that answer or up to the next. None if it is refused."""
        is_answer, end = message["role"] == "assistant", index + 1
        while not is_answer and end < len(chat.messages) and chat.messages[end]["role"] != "assistant":
            end += 1
        messages = [*chat.messages[:index], message, *chat.messages[index + 1 : end]]
        try:
            return render_chat(chat, messages, self._format, prompt=not is_answer)
        except TemplateRefusal:
            return None

    def _once(self, question: Hashable, writes: Callable[[Chat, int], bool], chat: Chat, index: int) -> bool:
        """Remembers that the template writes something, so that later rows need no second rendering."""
        self._found[question] = self._found.get(question) or writes(chat, index)
        return self._found[question]


def _has_meaning(key: str, message: Message) -> bool:
    """Whether some trainer or template would treat the message differently without that key."""
    value = message[key]
    if key in spellings.USUAL_VALUES:
        is_in_a_call = "tool_calls" in message or message["role"] == "tool"  # which says all that the key does
        return value not in ("", *spellings.USUAL_VALUES[key]) and not is_in_a_call
    if key == "label":  # as a mark on a bad answer
        return as_truth(value) is False or value == 0
    if key in spellings.REASONING_DETAILS_KEYS:
        return bool(value) and "reasoning_content" not in message
    return bool(value) and key in (*spellings.TEXT_KEYS, *spellings.MEDIA_KEYS, *spellings.PARTLY_TRAINED_KEYS)


class _Text:
    """Looks for each piece from where it found the one before, so that a long chat is read once."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def holds(self, piece: str) -> bool:
        if (found := self._text.find(piece := piece.strip(), self._position)) >= 0:
            self._position = found
            return True
        if piece in self._text or json.dumps(piece, ensure_ascii=False)[1:-1] in self._text:
            return True
        return "".join(piece.split()) in self._without_spaces

    @cached_property
    def _without_spaces(self) -> str:
        return "".join(self._text.split())
