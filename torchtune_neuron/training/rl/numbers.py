"""Parses the last number in a text: a decimal, a fraction or scientific notation, in plain text or LaTeX."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
_EXPONENT = r"[-+]?\d{1,3}(?!\d|\.\d)"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)}}])-)? \$?
    (?: (?:(?P<whole>\d+)(?:\ |(?=\\)))?
        (?: \\frac\{{(?P<over>-?{_DECIMAL})\}}\{{(?P<under>-?{_DECIMAL})\}}
          | (?P<left>{_DECIMAL})\ ?/\ ?(?P<right>-?{_DECIMAL}) )
      | (?:(?P<factor>{_DECIMAL})\ ?[*x]\ ?)? 10\^(?P<power>{_EXPONENT}|\{{{_EXPONENT}\}}|\({_EXPONENT}\))
      | (?P<decimal>{_DECIMAL}(?:[eE]{_EXPONENT})?)
    )
    """,
    re.VERBOSE,
)
# Each pattern on the left is replaced with the text on the right before parsing.
_SPELLINGS = (
    (r"[\u2212\u2013]", "-"),
    (r"\u2044", "/"),
    (r"\\times|\\cdot|[\u00d7\u00b7]", "*"),
    (r"\\pi\b", "\u03c0"),
    (r"\\\$", "$"),
    (r"\{,\}", ","),
    (r"\\left|\\right|\\!", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
    (r"\^\{?\\circ\}?", " degrees"),
    (r"(?<![a-z])([ckm]?m|ft|in|yd|mi|s|units?)\}?\^\{?[23]\}?", r" \1"),  # the power belongs to the unit
)
_OPERAND = r"(?:[)}\u03c0]|(?<![A-Za-z'])[a-z]|\^\d+)"
# Text just before or just after a number which shows that the number is only part of a formula.
_FORMULA_BEFORE = re.compile(
    rf"""
    (?: [\^/\u00f7\u221a] | \\div | \\pm | \\frac | [}}\]]\{{ | \d[eE]\+?
      | (?<![A-Za-z])(?:sqrt|log|ln|exp|sin|cos|tan)_? | (?<![A-Za-z])[a-z][_(]
      | (?:{_OPERAND}|\d)(?:\+|\*\*?|\ [+*]\ )(?!\ ) | {_OPERAND}(?:-|\ -\ )(?!\ )
    ) \ ?[({{]*-? \Z
    """,
    re.VERBOSE,
)
_FORMULA_AFTER = re.compile(r"\)?\^|[xyzabin]\b|[)}]? ?(?:[-+*/] ?)?(?:\u03c0|\u221a|\\?sqrt)| ?[-+*/] ?[xyzn]\b")
_CHARACTERS_BEFORE = 24


def last_number_in(text: str) -> Fraction | None:
    """Returns None if there is no number, or if the last one is part of a formula, as in `x^2` and `\\sqrt{2}`."""
    text = _respelled(text)
    if not (found := list(_NUMBER.finditer(text))):
        return None
    start, end = found[-1].span()
    if _FORMULA_BEFORE.search(text, max(0, start - _CHARACTERS_BEFORE), start) or _FORMULA_AFTER.match(text, end):
        return None
    return _value(found[-1])


def _respelled(text: str) -> str:
    text = re.sub(r"[\u00bc-\u00be\u2150-\u215e]", lambda x: " " + unicodedata.normalize("NFKC", x[0]), text)  # ½
    text = re.sub(
        r"[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+", lambda x: "^" + unicodedata.normalize("NFKC", x[0]), text
    )
    for spelling, plain in _SPELLINGS:
        text = re.sub(spelling, plain, text)
    return text


def _value(number: re.Match[str]) -> Fraction | None:
    if number["decimal"]:
        value = _exact(number["decimal"])
    elif number["power"]:
        value = _exact(f"{number['factor'] or 1}e{number['power'].strip('{}()')}")
    elif denominator := _exact(number["under"] or number["right"]):
        value = _exact(number["whole"] or "0") + _exact(number["over"] or number["left"]) / denominator
    else:
        return None
    return -value if number["minus"] else value


def _exact(digits: str) -> Fraction:
    return Fraction(Decimal(digits.replace(",", "")))
