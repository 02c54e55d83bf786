"""Formats dates, times and durations as Excel does. A workbook stores each as a number of days."""

import datetime
from typing import NamedTuple

from openpyxl.utils.datetime import from_excel

DATE_CODE = r"am/pm|a/p|\[h+\]|\[m+\]|\[s+\]|y+|m+|d+|h+|s+"
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_SYSTEM_DATE = ("f800", "x-sysdate")  # locale codes that mean the reader's own date format
_SECONDS_IN = {"h": 3600, "m": 60, "s": 1}


class CannotShow(Exception):
    """We do not know what Excel displays for this value in this format."""


class Piece(NamedTuple):
    """One element of a number format: a code such as `yyyy` or `0`, or literal text."""

    code: str  # in lower case; empty for literal text
    text: str


def shown_date(days: float, pieces: list[Piece], locale: str, epoch: datetime.datetime) -> str:
    """Returns the text that Excel displays for a date or time.

    A full date in digits is always written as 2026-01-31, since Excel's order often depends on the reader's locale.
    """
    if days < 0:
        raise CannotShow
    codes = _with_minutes([piece.code for piece in pieces])
    decimals = codes.count("0")
    seconds, fraction = divmod(round(days * 86400 * 10**decimals), 10**decimals)
    try:
        day = from_excel(max(1, seconds // 86400), epoch)
    except (OverflowError, ValueError):
        raise CannotShow from None
    kinds = {code[:1] for code in codes}
    has_names = any(code.startswith(("mmm", "ddd")) for code in codes)
    is_english = not locale or locale.endswith("09") or locale.startswith("en")
    if kinds >= {"y", "m", "d"} and (not has_names or not is_english or locale in _SYSTEM_DATE):
        moment = day + datetime.timedelta(seconds=seconds % 86400)
        return moment.isoformat(" ", "seconds") if seconds % 86400 and kinds & {"h", "s"} else str(day.date())
    if has_names and not is_english:
        raise CannotShow
    hour, digits, texts = seconds // 3600 % 24, iter(f"{fraction:0{decimals}}"), []
    on_clock = (hour % 12 or 12) if {"am/pm", "a/p"} & set(codes) else hour
    numbers = {"h": on_clock, "n": seconds // 60 % 60, "s": seconds % 60, "d": day.day, "m": day.month}
    for code, piece in zip(codes, pieces, strict=True):
        if code in ("am/pm", "a/p"):
            morning, afternoon = (piece.text.upper() if code == "am/pm" else piece.text).split("/")
            texts.append(afternoon if hour >= 12 else morning)
        elif code.startswith("["):
            texts.append(f"{seconds // _SECONDS_IN[code[1]]:0{len(code) - 2}}")
        elif code.startswith("y"):
            texts.append(str(day.year) if len(code) > 2 else f"{day.year % 100:02}")
        elif code.startswith(("mmm", "ddd")):
            name = _MONTHS[day.month - 1] if code[0] == "m" else _DAYS[day.weekday()]
            texts.append(name[0] if code == "mmmmm" else name[:3] if len(code) == 3 else name)
        elif code[:1] in numbers:
            texts.append(f"{numbers[code[0]]:0{min(2, len(code))}}")
        elif code == "0":
            texts.append(next(digits))
        elif code in ("", ".", ",", "/", "t", "z"):
            texts.append(piece.text)
        elif code != "@":
            raise CannotShow
    return "".join(texts)


def _with_minutes(codes: list[str]) -> list[str]:
    """Replaces m with n wherever it means minutes: after hours, or before seconds."""
    if "n" in codes:
        raise CannotShow
    codes = list(codes)
    units = [(at, code.lstrip("[")[0]) for at, code in enumerate(codes) if code.strip("[]").isalpha()]
    for index, (at, _) in enumerate(units):
        before, after = (
            units[neighbour][1] if 0 <= neighbour < len(units) else "" for neighbour in (index - 1, index + 1)
        )
        if codes[at] in ("m", "mm") and (before == "h" or after == "s"):
            codes[at] = codes[at].replace("m", "n")
    return codes
