"""Guesses from one row which of its columns ask and which answers, for a message that can be pasted."""

import re
import shlex
from collections.abc import Iterable
from typing import Any

from torchtune_neuron.data.cells import as_text, is_missing
from torchtune_neuron.data.messages import holds_messages

_ANSWERS = re.compile(
    r"(?i)answer|reply|response|resolution|label|class|categor|intent|team|queue|target|output|summar"
)
_QUESTIONS = re.compile(r"(?i)body|text|message|question|query|description|content|request")
_LABELS = re.compile(r"(?i)(.*[\s_])?(label|class|category|intent|sentiment|team|queue|target)([\s_].*)?")
_TITLES = re.compile(r"(?i)subject|title|headline")
_BOOKKEEPING = re.compile(r"(?i)(.*[\s_])?(id|no\.?|number|date|time|created|updated)([\s_].*)?")


def suggest_mapping(values: dict[str, Any], key: str) -> str:
    """Overrides with which the row can be read. `key` is its dataset's, such as `dataset_val`."""
    if chats := [name for name, value in values.items() if not isinstance(value, str) and holds_messages(value)]:
        return _overrides(f"{key}.columns", messages=chats[0])
    texts = {name: as_text(x) for name, x in values.items() if not (is_missing(x) or isinstance(x, bytes))}
    # This row may lack what the others have, so a telling name counts for more than a cell.
    names = [name for name in texts if texts[name].strip() or _ANSWERS.search(name) or _QUESTIONS.search(name)]
    content = [name for name in names if not _BOOKKEEPING.fullmatch(name)]
    names = content if len(content) > 1 else names
    if len(names) < 2:
        return _overrides(f"{key}.columns", text=names[0] if names else "COLUMN")
    hinted = [name for name in names if _ANSWERS.search(name)][:1]
    is_pair = len(names) == 2 and not hinted
    ranks = {name: (bool(_QUESTIONS.search(name)), len(texts[name])) for name in names if name not in hinted}
    asked = names[0] if is_pair else max(ranks, key=ranks.__getitem__)
    others = [name for name in names if name != asked]
    answered = (hinted or others)[-1]
    title = next((name for name in others if name != answered and _TITLES.search(name)), None)
    if title is None or re.search(r"[{}\\]", title + asked + answered):
        return _overrides(f"{key}.columns", prompt=asked, completion=answered)
    return _overrides(f"{key}.format", prompt=f"{{{title}}}\\n\\n{{{asked}}}", completion=f"{{{answered}}}")


def unused_label(text_column: str, names: Iterable[str], key: str) -> str | None:
    """What to say of plain text that has a column of labels beside it, if it has."""
    if label := next((name for name in names if name != text_column and _LABELS.fullmatch(name)), None):
        mapping = _overrides(f"{key}.columns", prompt=text_column, completion=label)
        return f"it is plain text, and '{label}' is not trained. To train that as the answer, add: {mapping}"
    return None


def _overrides(section: str, **values: str) -> str:
    return " ".join(f"{section}.{role}={shlex.quote(value)}" for role, value in values.items())
