"""Converts one cell of a row: to text, a number, a boolean, or a list or object that was stored as text."""

import ast
import json
import math
import warnings
from typing import Any

from torchtune_neuron.data.readers.error_cells import NAN_CELL
from torchtune_neuron.data.readers.rows import BadRow, limit_nesting, parse_json
from torchtune_neuron.data.shapes import spellings
from torchtune_neuron.data.shapes.spellings import first_of

_LONGEST_REPR = 1 << 20  # Python's parser needs a few hundred bytes of memory per character


def is_missing(value: Any) -> bool:
    """Whether a value is null or NaN, which is how pandas represents an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    """Whether a cell is missing, white space, or an empty list or object (which may be written as text)."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", NAN_CELL)
    if isinstance(value, list | dict):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return is_missing(value) or (isinstance(value, bytes) and not value)


def fields_of(value: dict[Any, Any]) -> dict[str, Any]:
    """Returns an object with its keys in lower case, and without its missing values."""
    return {str(key).strip().lower(): item for key, item in value.items() if not is_missing(item)}


def as_text(value: Any) -> str:
    """Returns a cell as text. Blocks of text are joined. A number or any other object is written as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        raise BadRow("a column contains bytes where text is expected")
    blocks = value if isinstance(value, list) else [value]
    texts = [text_of_block(block) for block in blocks]
    if blocks and None not in texts:
        return "".join(texts)  # type: ignore[arg-type]
    if any(text is not None and "type" in block for text, block in zip(texts, blocks, strict=True)):
        raise not_text(blocks[texts.index(None)])
    return as_json(value)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def block_kind(fields: dict[str, Any]) -> str | None:
    """Returns "text", "reasoning", "call", "result" or "image" for a content block, and None for any other object."""
    if "type" in fields:
        kind = spellings.BLOCK_TYPES.get(str(fields["type"]))
    else:
        keys = fields.keys() - spellings.BLOCK_NOTES
        kind = spellings.BLOCK_KEYS.get(keys.pop()) if len(keys) == 1 else None
    return "reasoning" if kind == "text" and fields.get("thought") is True else kind


def text_of_block(block: Any, kind: str = "text") -> str | None:
    """Returns the text of a content block of the given `kind`, and None for anything else."""
    if not isinstance(block, dict):
        return None
    fields = fields_of(block)
    if "parts" in fields and fields.keys() <= {"parts", "role"} and isinstance(fields["parts"], list):
        texts = [text_of_block(part, kind) for part in fields["parts"]]
        return None if None in texts else "".join(texts)  # type: ignore[arg-type]
    text = first_of(fields, spellings.BLOCK_TEXT_KEYS) if block_kind(fields) == kind else None
    text = text.get("value") if isinstance(text, dict) and "type" in fields else text
    return text if isinstance(text, str) else None


def not_text(block: Any) -> BadRow:
    return BadRow(f"only text, and images in a user's message, can be trained on, but one block is {shown(block)}")


def as_structure(value: Any, column: str) -> Any:
    """Parses a list or an object that a cell contains as JSON, or as a Python literal."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as problem:
        if not (value.lstrip().startswith(("[", "{")) and "'" in value):
            raise BadRow(f"'{column}' contains {problem}") from None
        if len(value) <= _LONGEST_REPR:
            try:
                with warnings.catch_warnings(action="ignore"):
                    structure = ast.literal_eval(value.strip())
                limit_nesting(structure)
                return json.loads(json.dumps(structure))  # tuples become lists, and sets are refused
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                pass
        remedy = "If Python printed it, save the rows as JSONL: to_json(orient='records', lines=True)"
        raise BadRow(f"'{column}' contains {problem}. {remedy}") from None


def as_truth(value: Any) -> bool | None:
    """Reads a value as yes or no, and returns None if it is neither."""
    if isinstance(value, str):
        return spellings.TRUTHS.get(value.strip().lower()) if len(value) < 20 else None
    return value if isinstance(value, bool) else None


def as_number(value: Any) -> float | None:
    """Returns a cell as a number, even if it is stored as text. Yes is 1 and no is 0."""
    if (truth := as_truth(value)) is not None:
        return float(truth)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def as_reasoning_switch(value: Any) -> dict[str, Any] | None:
    """Returns the template variables for a value such as "off" or "high", or None if the value is reasoning text."""
    if isinstance(value, dict):
        value = first_of(fields_of(value), ("effort", "enabled", "type"))
    if isinstance(value, str) and value.strip().lower() in spellings.EFFORTS:
        return {"reasoning_effort": value.strip().lower()}
    truth = bool(int(value)) if value in (0, 1, "0", "1") else as_truth(value)
    return None if truth is None else {"enable_thinking": truth}


def shown(value: Any) -> str:
    return repr(value)[:80]
