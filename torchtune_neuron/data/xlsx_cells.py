"""The text that a cell of a workbook shows."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from torchtune_neuron.data.rows import Unreadable

# Excel escapes control characters. openpyxl has already undone the escape of text that only looks like one.
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_SECTION = re.compile(r'(?:"[^"]*"|\\.|[^;])+')  # for positive numbers, negative ones, and zero
# A piece of a section: quoted, escaped, a currency; what shows nothing; or one character.
_PIECE = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|(\[[A-Za-z]\w*\]|[_*].)|(.)')
_TEXT = "T"  # stands in a section's outline for each piece of fixed text
_DECIMAL = re.compile(r"([T%]*)([#,]*)(0*)(?:\.(0*)(#*))?([T%]*)")


def cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"the error {value}")
    if isinstance(value, str):
        return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    style = cell.number_format
    if isinstance(value, datetime.datetime):
        shows_time = value.time() != datetime.time() and re.search("[hHsS]", re.sub(r"\[.*?\]", "", style))
        return value.isoformat(" ", "seconds") if shows_time else str(value.date())
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in style)
    return _number(value, style) if isinstance(value, int | float) else str(value)


def _number(value: float, style: str) -> str:
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # as many digits as Excel keeps
    sections = _SECTION.findall(style) or [""]
    has_own_sign = value < 0 and len(sections) > 1
    outline, texts = "", []
    for *fixed, hidden, character in _PIECE.findall(sections[int(has_own_sign)]):
        if character.isalnum() or character in (*"#,.%?/[@",):
            outline += character
            texts.append(character)
        elif not hidden:
            outline += _TEXT
            texts.append("".join(fixed) or character)
    sign = "-" * (value < 0 and not has_own_sign)
    if (match := _DECIMAL.fullmatch(outline)) and (match[2] or match[3]) and not match[2].endswith(","):
        before, optional, whole, decimals, more, after = match.groups("")
        scaled = abs(exact) * (100 if "%" in outline else 1)
        rounded = scaled.quantize(Decimal(10) ** -len(decimals + more), ROUND_HALF_UP, Context(prec=999))
        units, _, fraction = f"{rounded:f}".partition(".")
        units = f"{int(units):0{max(1, len(whole))}{',' * (',' in optional)}}"
        number = f"{units}.{fraction.rstrip('0').ljust(len(decimals), '0')}".rstrip(".")
        return (sign + "".join([*texts[: len(before)], number, *texts[len(texts) - len(after) :]])).strip()
    places = outline.count("0")
    if set(outline) == {"0", _TEXT} and exact == int(exact) and 0 <= exact < 10**places:  # such as a postcode
        digits = iter(f"{int(exact):0{places}}")
        return "".join(next(digits) if kind == "0" else text for kind, text in zip(outline, texts, strict=True))
    return f"{exact:f}"
