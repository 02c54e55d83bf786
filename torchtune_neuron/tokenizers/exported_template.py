"""Adds lines to an exported chat template, so that other programs prompt the model as training did.

The lines add the default system prompt to a chat that has none, set the template's variables unless the caller does,
and fix the date. A template that needs none of them is exported unchanged.
"""

import re
from datetime import datetime
from typing import Any

_FIRST, _LAST = "{# The defaults that this model was trained with. #}\n", "{# Its chat template follows. #}\n"
_SYSTEM = "{%- if messages[0]['role'] != 'system' %}{%- set messages = [{'role': 'system', 'content': "
_SYSTEM_END = "}] + messages %}{%- endif %}"
# If a folder's prompting.json has no `replaces_system_prompt`, its template has only the system prompt's line.
_LONE_SYSTEM_LINE = rf'{re.escape(_SYSTEM)}"(?:[^"\\]|\\.)*"{re.escape(_SYSTEM_END)}\{{\{{- \'\' \}}\}}'
_DEFAULTS = re.compile(rf"\A(?:{re.escape(_FIRST)}.*?\n{re.escape(_LAST)}|{_LONE_SYSTEM_LINE})", re.DOTALL)
_DATE_FORMAT = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# The only escapes that llama.cpp reads.
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def with_defaults(source: str, system_prompt: str | None, variables: dict[str, Any], date: datetime) -> str:
    lines = [_SYSTEM + literal(system_prompt) + _SYSTEM_END] if system_prompt else []
    for name, value in variables.items():
        if reads(source, name):
            is_missing = f"{name} is not defined or {name} is none"
            lines.append(f"{{%- if {is_missing} %}}{{%- set {name} = {literal(value)} %}}{{%- endif %}}")
    if dates := {pattern: date.strftime(pattern) for _, pattern in _DATE_FORMAT.findall(source)}:
        choices = "".join(
            f"{{{{ {literal(text)} if pattern == {literal(pattern)} }}}}" for pattern, text in dates.items()
        )
        lines.append(f"{{%- macro strftime_now(pattern) %}}{choices}{{%- endmacro %}}")
    return _FIRST + "\n".join(lines) + "\n" + _LAST + source if lines else source


def without_defaults(source: str) -> str:
    return _DEFAULTS.sub("", source)


def reads(source: str, variable: str) -> bool:
    """Whether a template's source mentions a variable."""
    return variable.isidentifier() and bool(re.search(rf"\b{variable}\b", source))


def literal(value: Any) -> str:
    """Returns a JSON value as a Jinja expression. A string stays a string, whatever braces and quotes it contains."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    return f'"{value.translate(_ESCAPES)}"' if isinstance(value, str) else str(value).lower()
