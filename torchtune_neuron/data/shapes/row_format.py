"""`dataset.format`: builds a row's prompt and answer out of its columns."""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from torchtune_neuron.data.readers.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadRow,
    parse_json,
    require_utf8,
    require_value,
)
from torchtune_neuron.data.shapes.cells import as_json, as_text, is_missing
from torchtune_neuron.utils.errors import UserError, suggest

_PIECE = re.compile(r"(\{\{|\}\})|\{([^{}]+)\}|([{}])")
_ANSWERS = ("completion", "chosen", "rejected", "label", "reasoning")
_REQUIRED = ({"prompt", "completion"}, {"prompt", "chosen", "rejected"}, {"prompt"}, {"text"})
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


class _Placeholder(NamedTuple):
    """A `{Column}` in a template."""

    column: str
    within: Literal["text", "a JSON string", "JSON"]


class RowFormat:
    def __init__(self, templates: dict[str, str], key: str, *, only_prompts: bool) -> None:
        """With `only_prompts`, a row need not have the columns of an answer."""
        self._key, self._only_prompts = key, only_prompts
        for role, template in templates.items():
            if role not in (roles := ("prompt", "system", "text", *_ANSWERS)):
                raise UserError(f"Unknown key '{key}.{role}'. {suggest(role, roles)}")
            if any(piece[3] for piece in _PIECE.finditer(template)):
                raise UserError(
                    f"{key}.{role} has a lone brace. Write a column as {{Name}}, and double a literal brace."
                )
        given = templates.keys() - ({"system", "label", "reasoning"} if "prompt" in templates else set())
        if given not in _REQUIRED or (given == {"prompt"} and not only_prompts):
            raise UserError(f"{key} needs prompt and completion; or prompt, chosen and rejected; or text alone.")
        if "reasoning" in templates and "completion" not in templates:
            raise UserError(f"{key}.reasoning is the reasoning before a completion, so it needs {key}.completion.")
        self._columns = {
            role: [piece[2] for piece in _PIECE.finditer(text) if piece[2]] for role, text in templates.items()
        }
        self._templates = templates
        for role in ("text", "completion", "reasoning"):
            self.require_a_column(role)
        self._pieces = {role: _pieces(text) for role, text in templates.items()}
        self._used = {_normalised(name) for names in self._columns.values() for name in names}

    def require_a_column(self, role: str) -> None:
        """Refuses a template that is the same for every row. A prompt may be, if the rows differ in their images."""
        if self._columns.get(role) == []:
            name = self._templates[role][:40]
            raise UserError(f"{self._key}.{role} names no column. Put a column's name in braces: '{{{name}}}'.")

    def uses(self, name: str) -> bool:
        return _normalised(name) in self._used

    def columns_by_role(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """Returns, for each role of the format, which of a row's column `names` its template uses."""
        return {
            role: [name for name in names if _normalised(name) in map(_normalised, used)]
            for role, used in self._columns.items()
        }

    def is_header(self, names: list[str]) -> bool:
        return self._lacking({_normalised(name) for name in names}) is None

    def apply(self, values: dict[str, Any]) -> dict[str, str]:
        """Returns the text of each role. Braces inside a cell are not expanded."""
        cells = {_normalised(name): value for name, value in values.items()}
        if lacking := self._lacking(set(cells)):
            require_utf8(" ".join(values))
            role, name = lacking
            raise BadRow(f"{self._key}.{role} uses {{{name}}}, and the row has no such column. {suggest(name, values)}")

        texts, room = {}, MAX_ROW_CHARACTERS
        for role, names in self._columns.items():
            if not all(_normalised(name) in cells for name in names):
                continue
            used = {name: require_value(name, cells[_normalised(name)]) for name in names}
            if role != "system" and names and not any(_cell_text(cell, "text").strip() for cell in used.values()):
                texts[role] = ""  # the template's fixed words alone must not be taken for an answer
                continue
            written = []
            for piece in self._pieces[role]:
                written.append(piece if isinstance(piece, str) else _cell_text(used[piece.column], piece.within))
                if (room := room - len(written[-1])) < 0:
                    raise BadRow(f"with {self._key}, {TOO_LARGE}")
            texts[role] = "".join(written)
        return texts

    def _lacking(self, present: set[str]) -> tuple[str, str] | None:
        """Returns the first role and column that the format needs and the row lacks."""
        needed = [
            (role, names) for role, names in self._columns.items() if not (self._only_prompts and role in _ANSWERS)
        ]
        return next(
            ((role, name) for role, names in needed for name in names if _normalised(name) not in present), None
        )


def _pieces(template: str) -> list[str | _Placeholder]:
    """Splits a template into fixed text and placeholders, and records for each placeholder whether it is in JSON."""
    fixed, columns, end = [""], [], 0
    for found in _PIECE.finditer(template):
        fixed[-1] += template[end : found.start()] + (found[1] or "")[:1]
        end = found.end()
        if found[2]:
            columns.append(found[2])
            fixed.append("")
    fixed[-1] += template[end:]
    example = "1".join(fixed)  # a digit is valid JSON both inside and outside a string
    spans = _json_spans(example)
    strings = [found.span() for span in spans for found in _JSON_STRING.finditer(example, *span)]
    pieces: list[str | _Placeholder] = [fixed[0]]
    at = len(fixed[0])
    for column, text in zip(columns, fixed[1:], strict=True):
        in_json, in_string = (any(start <= at < stop for start, stop in ranges) for ranges in (spans, strings))
        pieces += [_Placeholder(column, "a JSON string" if in_string else "JSON" if in_json else "text"), text]
        at += 1 + len(text)
    return pieces


def _json_spans(text: str) -> list[tuple[int, int]]:
    """Returns the ranges of a text that are JSON and contain a string. `[1]` alone is more likely prose."""
    spans, end = [], 0
    for start in (found.start() for found in re.finditer(r"[\[{]", text)):
        if start >= end:
            with suppress(ValueError, RecursionError):
                _, end = json.JSONDecoder(strict=False).raw_decode(text, start)
                if '"' in text[start:end]:
                    spans.append((start, end))
    return spans


def _cell_text(value: Any, within: str) -> str:
    if within == "JSON":
        return _as_json_value(value)
    text = "" if is_missing(value) else as_text(value)
    return text if within == "text" else as_json(text)[1:-1]


def _as_json_value(value: Any) -> str:
    """Returns a cell as JSON. Text that is already JSON, such as `7` or `["a"]`, is kept; other text is quoted."""
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return "null"
    if not isinstance(value, str):
        return as_json(value)
    if value in ("TRUE", "FALSE", "True", "False"):  # as Excel and pandas write them
        return value.lower()
    try:
        json.dumps(parse_json(value), allow_nan=False)
    except (BadRow, ValueError):
        return as_json(value)
    return value


def _normalised(name: str) -> str:
    return " ".join(name.lower().split())
