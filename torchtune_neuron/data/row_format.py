"""`dataset.format`: builds a row's prompt and answer out of its columns."""

import re
from typing import Any

from torchtune_neuron.data.cells import as_text, is_missing
from torchtune_neuron.data.rows import BadRow, require_utf8, require_value
from torchtune_neuron.errors import UserError, suggest

_PIECE = re.compile(r"(\{\{|\}\})|\{([^{}]+)\}|([{}])")
_ANSWERS = ("completion", "chosen", "rejected", "label")
_REQUIRED = ({"prompt", "completion"}, {"prompt", "chosen", "rejected"}, {"prompt"}, {"text"})


class RowFormat:
    def __init__(self, templates: dict[str, str], key: str, *, only_prompts: bool) -> None:
        """With `only_prompts`, a row need not have the columns of an answer."""
        self._templates, self._key, self._only_prompts = templates, key, only_prompts
        for role, template in templates.items():
            if role not in (roles := ("prompt", "system", "text", *_ANSWERS)):
                raise UserError(f"Unknown key '{key}.{role}'. {suggest(role, roles)}")
            if any(piece[3] for piece in _PIECE.finditer(template)):
                raise UserError(f"{key}.{role} has a lone brace. Write a column as {{Name}}, and a plain brace twice.")
        given = templates.keys() - ({"system", "label"} if "prompt" in templates else set())
        if given not in _REQUIRED or (given == {"prompt"} and not only_prompts):
            raise UserError(f"{key} needs prompt and completion; or prompt, chosen and rejected; or text alone.")
        self._columns = {role: [x[2] for x in _PIECE.finditer(text) if x[2]] for role, text in templates.items()}
        if constant := [role for role in ("prompt", "text", "completion") if self._columns.get(role) == []]:
            name = templates[constant[0]][:40]
            raise UserError(f"{key}.{constant[0]} names no column. Put a column's name in braces: '{{{name}}}'.")
        self._used = {_spelled(name) for names in self._columns.values() for name in names}

    def is_header(self, names: list[str]) -> bool:
        return self._lacking({_spelled(name) for name in names}) is None

    def apply(self, values: dict[str, Any]) -> dict[str, str]:
        """The text of each role. A cell is put in once, and nothing in it is expanded."""
        cells = {_spelled(name): value for name, value in values.items()}
        if lacking := self._lacking(set(cells)):
            require_utf8(" ".join(values))
            role, name = lacking
            raise BadRow(f"{self._key}.{role} uses {{{name}}}, and the row has no such column. {suggest(name, values)}")

        def cell(name: str) -> str:
            value = require_value(name, cells[_spelled(name)])
            return "" if is_missing(value) else as_text(value)

        texts = {}
        for role, names in self._columns.items():
            if all(_spelled(name) in cells for name in names):
                # Its fixed words alone must not pass for an answer.
                is_empty = role != "system" and names and not any(cell(name).strip() for name in names)
                texts[role] = (
                    "" if is_empty else _PIECE.sub(lambda x: cell(x[2]) if x[2] else x[1][0], self._templates[role])
                )
        return texts

    def describe(self, names: list[str]) -> str:
        used = ", ".join(name for name in names if _spelled(name) in self._used)
        ignored = ", ".join(name for name in names if _spelled(name) not in self._used)
        return f"{self._key} (columns: {used}{ignored and '; ignored: ' + ignored})"

    def _lacking(self, present: set[str]) -> tuple[str, str] | None:
        needed = (each for each in self._columns.items() if not (self._only_prompts and each[0] in _ANSWERS))
        return next(((role, name) for role, names in needed for name in names if _spelled(name) not in present), None)


def _spelled(name: str) -> str:
    return " ".join(name.lower().split())
