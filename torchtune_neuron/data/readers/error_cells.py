"""Recognises the text that a spreadsheet or pandas writes into a CSV cell in place of a value."""

import re

from torchtune_neuron.data.readers.rows import Unreadable

# The errors of Excel, Google Sheets and LibreOffice, with their German, French and Spanish names. A run of `#` is what
# a spreadsheet shows for a number that is too wide for its column.
_ERROR = re.compile(
    r"#¡?(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|PYTHON"
    r"|WERT|BEZUG|ZAHL|ÜBERLAUF|VALEUR|NOMBRE|NUL|VALOR|NULO)!"
    r"|#¿?(NAME|NOM|NOMBRE)\?|#(N/A|N/D|NV|GETTING_DATA)|Err:5\d\d|#{7,}"
)
_NAN_SPELLINGS = frozenset(("NaN", "nan", "NaT", "<NA>"))
NAN_CELL = Unreadable("NaN, which marks a missing value")


def is_spreadsheet_error(text: str) -> bool:
    return bool(_ERROR.fullmatch(text.strip()))


def checked_cell(text: str) -> str:
    """Returns a CSV cell's text, or an `Unreadable` if the whole cell is an error or NaN."""
    if text.strip() in _NAN_SPELLINGS:
        return NAN_CELL
    return Unreadable(f"the spreadsheet error {text.strip()}") if is_spreadsheet_error(text) else text
