"""Derives Ollama's Go template from the model's Jinja template, by rendering chats whose messages are marker text."""

import re
from collections.abc import Callable
from typing import NamedTuple

from torchtune_neuron.tokenizers.template import Message, TemplateRefusal

Render = Callable[[list[Message]], str]

_MARK, _SYSTEM_MARK = "Zq7mark{}Zq7", "Zq7systemZq7"
_SPACE = "9 10 11 12 13 32"  # as bytes
_TRIM_START = (
    f"{{{{ range len $text }}}}{{{{ if eq (index $text 0) {_SPACE} }}}}{{{{ $text = slice $text 1 }}}}"
    "{{ else }}{{ break }}{{ end }}{{ end }}"
)
_TRIM_END = (
    f"{{{{ range len $text }}}}{{{{ $end := len (slice $text 1) }}}}{{{{ if eq (index $text $end) {_SPACE} }}}}"
    "{{ $text = slice $text 0 $end }}{{ else }}{{ break }}{{ end }}{{ end }}"
)


class _Pieces(NamedTuple):
    """The text that a template writes around the questions and answers. Any piece may contain `_SYSTEM_MARK`."""

    before_lone_question: str
    after_lone_question: str
    before_first_question: str
    before_answer: str
    before_question: str
    before_last_question: str
    after_last_question: str

    def of_chat(self, questions: int) -> list[str]:
        middle = [self.before_answer, self.before_question] * (questions - 2)
        last = [self.before_answer, self.before_last_question, self.after_last_question]
        return [self.before_first_question, *middle, *last]


def go_template(render: Render) -> str | None:
    """Returns a template that renders chats without tools as `render` does, or None if no Go template here can."""
    without_system, with_system = (_for_chats(render, has_system) for has_system in (False, True))
    if without_system is None:
        return None
    if with_system is None:  # the model takes no system prompt, so a request with one fails
        with_system = '{{ template "this model takes no system prompt" }}'
    return _choice(".System", with_system, without_system)


def _for_chats(render: Render, has_system: bool) -> str | None:
    lone, short, medium, long = (_between(render, questions, has_system) for questions in (1, 2, 3, 4))
    if not (lone and medium):
        return None
    pieces = _Pieces(*lone, *medium[:3], *medium[4:])
    if [short, medium, long] != [pieces.of_chat(questions) for questions in (2, 3, 4)]:
        return None
    chat = _chat(2, has_system)
    system = _text(render, chat, 0, "$.System") if has_system else ""
    question, answer = (_text(render, chat, index, ".Content") for index in (-1, -2))
    go = _Pieces(*(system.join(map(_printed, piece.split(_SYSTEM_MARK))) for piece in pieces))
    opening = _choice(
        "$first",
        _choice("$last", go.before_lone_question, go.before_first_question),
        _choice("$last", go.before_last_question, go.before_question),
    )
    closing = _choice("$last", _choice("$first", go.after_lone_question, go.after_last_question), go.before_answer)
    return (
        "{{ $first := true }}{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        f'{{{{ if eq .Role "user" }}}}{opening}{question}{closing}{{{{ $first = false }}}}'
        f'{{{{ else if eq .Role "assistant" }}}}{answer}{{{{ end }}}}{{{{ end }}}}'
    )


def _chat(questions: int, has_system: bool) -> list[Message]:
    turns = [{"role": "assistant" if n % 2 else "user", "content": _MARK.format(n)} for n in range(2 * questions - 1)]
    return [{"role": "system", "content": _SYSTEM_MARK}, *turns] if has_system else turns


def _between(render: Render, questions: int, has_system: bool) -> list[str] | None:
    """Returns the text before, between and after the turns, or None unless every message is rendered, in order."""
    try:
        text = render(_chat(questions, has_system))
    except TemplateRefusal:
        return None
    pieces = re.split(_MARK.format(r"(\d)"), text)
    is_whole = pieces[1::2] == [str(n) for n in range(2 * questions - 1)] and has_system == (_SYSTEM_MARK in text)
    return pieces[::2] if is_whole else None


def _text(render: Render, chat: list[Message], index: int, value: str) -> str:
    """Returns Go actions that print a message, trimming white space from the same ends as the Jinja template."""
    trimming = ""
    for pattern, actions in ((" \n{}", _TRIM_START), ("{}\n ", _TRIM_END)):
        padded = list(chat)
        padded[index] = chat[index] | {"content": pattern.format(chat[index]["content"])}
        if render(padded) == render(chat):
            trimming += actions
    return f"{{{{ $text := {value} }}}}{trimming}{{{{ $text }}}}" if trimming else f"{{{{ {value} }}}}"


def _choice(condition: str, then: str, otherwise: str) -> str:
    return then if then == otherwise else f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _printed(text: str) -> str:
    """Returns a Go action that prints `text` literally, whatever quotes and braces it contains."""
    escapes = {"\n": r"\n", "\\": r"\\"}
    escaped = (
        escapes.get(char) or (char if char.isprintable() and char != '"' else rf"\U{ord(char):08x}") for char in text
    )
    return f'{{{{ "{"".join(escaped)}" }}}}' if text else ""
