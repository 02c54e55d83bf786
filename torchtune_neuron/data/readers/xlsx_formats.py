"""Applies Excel's number formats to values."""

import datetime
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from torchtune_neuron.data.readers.xlsx_dates import DATE_CODE, CannotShow, Piece, shown_date

# The groups are quoted text, an escaped character, text in brackets, padding, and a code or a single character.
_PIECE = re.compile(
    rf'"([^"]*)"|\\(.)|\[(?![hms]+\])([^\]]*)\]|([_*].)|(general|e[+-]|{DATE_CODE}|.)', re.IGNORECASE | re.DOTALL
)
_CONDITION = re.compile(r"(<=|>=|<>|<|>|=)\s*(-?\d*\.?\d+)")
_COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_COLOUR = re.compile(r"black|blue|cyan|green|magenta|red|white|yellow|color ?\d+", re.IGNORECASE)
_DIGITS = ("0", "#", "?")
_UNFILLED = {"0": "0", "#": "", "?": " "}  # what a placeholder displays when it has no digit
_EXACT = Context(prec=999, rounding=ROUND_HALF_UP)


class _Section(NamedTuple):
    """One section of a format. There are up to four: for positive numbers, negative numbers, zero, and text."""

    pieces: list[Piece]
    condition: tuple[str, float] | None
    locale: str
    is_known: bool

    @property
    def codes(self) -> list[str]:
        return [piece.code for piece in self.pieces if piece.code]


def shown_text(text: str, style: str) -> str:
    sections = _sections(style)
    if len(sections) < 4 and "@" not in sections[-1].codes:
        return text
    pieces = sections[-1].pieces
    if any(re.fullmatch(DATE_CODE, piece.code) for piece in pieces):  # as in yy/mm/dd@
        return text
    return "".join(text if piece.code == "@" else piece.text for piece in pieces)


def shown_number(value: float, style: str, epoch: datetime.datetime) -> str:
    section, has_own_sign = _section_for(value, _sections(style))
    if not section.is_known:
        raise CannotShow
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # as many digits as Excel keeps
    codes, pieces, magnitude = section.codes, section.pieces, exact.copy_abs()
    if not exact.is_finite():
        raise CannotShow
    if any(re.fullmatch(DATE_CODE, code) for code in codes):
        return shown_date(value, pieces, section.locale, epoch).strip()
    if any(code.isalpha() and code != "general" for code in codes):
        raise CannotShow
    magnitude = _EXACT.multiply(magnitude, 100 ** codes.count("%"))
    if "general" in codes or "@" in codes:
        text = "".join(f"{magnitude:f}" if piece.code in ("general", "@") else piece.text for piece in pieces)
    elif "e+" in codes or "e-" in codes:
        text = _with_exponent(magnitude, pieces)
    elif re.search(r"[0#?]/[\d#?]", "".join(piece.code or "T" for piece in pieces)):
        text = _as_fraction(magnitude, pieces)
    else:
        text, rounded = _as_decimal(magnitude, pieces)
        has_own_sign = has_own_sign or not rounded
    return f"-{text.strip()}" if value < 0 and not has_own_sign and text.strip() else text.strip()


@lru_cache(maxsize=1024)
def _sections(style: str) -> list[_Section]:
    sections = [_Section([], None, "", True)]
    for quoted, escaped, bracketed, gap, code in _PIECE.findall(style or "General"):
        last = sections[-1]
        if code == ";":
            sections.append(_Section([], None, "", True))
        elif condition := _CONDITION.fullmatch(bracketed):
            sections[-1] = last._replace(condition=(condition[1], float(condition[2])))
        elif bracketed.startswith("$"):
            currency, _, locale = bracketed[1:].partition("-")
            last.pieces.append(Piece("", currency))
            is_known = last.is_known and _has_western_digits_and_calendar(locale.lower())
            sections[-1] = last._replace(locale=locale.lower(), is_known=is_known)
        elif bracketed and not _COLOUR.fullmatch(bracketed):
            sections[-1] = last._replace(is_known=False)
        elif code and ((code.isascii() and code.isalnum()) or len(code) > 1 or code in "#?.,%/@"):
            last.pieces.append(Piece(code.lower(), code))
        elif not (gap or bracketed):
            last.pieces.append(Piece("", quoted or escaped or code))
    return sections


def _has_western_digits_and_calendar(locale: str) -> bool:
    """A locale can select digits and a calendar with one hexadecimal byte each, as in 1010409 or en-US,101."""
    found = re.fullmatch(r"([0-9a-f]+)[0-9a-f]{4}|.*,([0-9a-f]+)", locale)
    digits, calendar = divmod(int(found[1] or found[2], 16), 256) if found else (0, 0)
    return digits in (0, 1) and calendar in (0, 1, 2)  # the default, or Western digits and the Gregorian calendar


def _section_for(value: float, sections: list[_Section]) -> tuple[_Section, bool]:
    """Returns the section that formats a number, and whether it is only for negative numbers and so adds no minus."""
    if len(sections) > 1 and "@" in sections[-1].codes:
        sections = sections[:-1]
    sections = sections[:3]
    usual = [[None], [(">=", 0), None], [(">", 0), ("<", 0), None]][len(sections) - 1]
    for section, default in zip(sections, usual, strict=True):  # type: ignore[call-overload]
        if (condition := section.condition or default) is None:
            return section, len(sections) == 2 and sections[0].condition in (None, (">=", 0), (">", 0))
        if _COMPARE[condition[0]](value, condition[1]):
            return section, condition[0] in ("<", "<=", "=") and condition[1] <= 0
    raise CannotShow


def _split_before(pieces: list[Piece], *codes: str) -> tuple[list[Piece], list[Piece]]:
    """Splits the pieces just before the first that has one of `codes`."""
    at = next((index for index, piece in enumerate(pieces) if piece.code in codes), len(pieces))
    return pieces[:at], pieces[at:]


def _placeholders(pieces: list[Piece]) -> int:
    """Counts the digit placeholders."""
    return sum(piece.code in _DIGITS for piece in pieces)


def _as_decimal(magnitude: Decimal, pieces: list[Piece]) -> tuple[str, Decimal]:
    """Returns the formatted text, and the number after rounding."""
    outline = "".join(piece.code[:1] or "T" for piece in pieces)
    if not _placeholders(pieces):
        return "".join(piece.text for piece in pieces), magnitude
    # A comma between placeholders groups the thousands. Each comma after them divides the number by a thousand.
    is_grouped = bool(re.search(r"[0#?],+[0#?]", outline.partition(".")[0]))
    thousands = sum(map(len, re.findall(r"(?<=[0#?]),+(?![,0#?])", outline)))
    silent = {index for found in re.finditer(r"(?<=[0#?]),+", outline) for index in range(*found.span())}
    whole, decimals = _split_before([piece for index, piece in enumerate(pieces) if index not in silent], ".")
    rounded = magnitude.scaleb(-3 * thousands, _EXACT).quantize(Decimal(10) ** -_placeholders(decimals), context=_EXACT)
    units, _, fraction = f"{rounded:f}".partition(".")
    digits = iter(fraction.rstrip("0"))
    after = [next(digits, _UNFILLED[piece.code]) if piece.code in _DIGITS else piece.text for piece in decimals]
    if decimals and not any(text.strip() for text, piece in zip(after, decimals, strict=True) if piece.code in _DIGITS):
        after[0] = ""
    return _filled(int(units), whole, is_grouped) + "".join(after), rounded


def _filled(number: int, pieces: list[Piece], is_grouped: bool = False) -> str:
    """Fills the placeholders with an integer's digits from the right. The first placeholder takes all that remain."""
    if not _placeholders(pieces):
        pieces = [*pieces, Piece("#", "#")]
    digits, places, written, texts = list(str(number or "")), _placeholders(pieces), 0, []
    for piece in reversed(pieces):
        if piece.code not in _DIGITS:
            texts.append(piece.text)
            continue
        places -= 1
        for _ in range(1 if places else max(1, len(digits))):
            digit = digits.pop() if digits else _UNFILLED[piece.code]
            is_thousand = is_grouped and digit.isdecimal() and written and written % 3 == 0
            texts.append(f"{digit}," if is_thousand else digit)
            written += 1
    return "".join(reversed(texts))


def _with_exponent(magnitude: Decimal, pieces: list[Piece]) -> str:
    mantissa, (mark, *rest) = _split_before(pieces, "e+", "e-")
    step = max(1, _placeholders(_split_before(mantissa, ".")[0]))  # ##0.0E+0 counts in threes
    exponent = magnitude.adjusted() // step * step if magnitude else 0
    text, rounded = _as_decimal(magnitude.scaleb(-exponent, _EXACT), mantissa)
    if rounded >= 10**step:
        exponent += step
        text, _ = _as_decimal(magnitude.scaleb(-exponent, _EXACT), mantissa)
    sign = "-" if exponent < 0 else mark.code[1].strip("-")
    return f"{text}{mark.text[0]}{sign}{_filled(abs(exponent), rest)}"


def _as_fraction(magnitude: Decimal, pieces: list[Piece]) -> str:
    outline = "".join(piece.code[:1] or "T" for piece in pieces)
    if not (parts := re.fullmatch(r"(T*)(?:([0#?,]+)T+)?[0#?]+/([#?]+|0+|[1-9]\d*)(T*)", outline)):
        raise CannotShow
    if parts[3][0] in _DIGITS:
        nearest = Fraction(magnitude).limit_denominator(10 ** len(parts[3]) - 1)
        above, below = nearest.numerator, nearest.denominator
    else:
        above, below = int(_EXACT.to_integral_value(magnitude * int(parts[3]))), int(parts[3])
    number = f"{above}/{below}"
    if parts[2]:
        units, above = divmod(above, below)
        whole = _as_decimal(Decimal(units), pieces[slice(*parts.span(2))])[0].strip()
        number = f"{whole} {above}/{below}".strip() if above else whole or "0"
    before, after = ("".join(piece.text for piece in pieces[slice(*parts.span(group))]) for group in (1, 4))
    return before + number + after
