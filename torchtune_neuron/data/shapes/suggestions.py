"""Suggests a column mapping for a row of unknown shape, if the column names leave little doubt."""

import re
from typing import Any

from torchtune_neuron.data.shapes.cells import as_number, is_blank
from torchtune_neuron.data.shapes.column_names import overrides
from torchtune_neuron.data.shapes.messages import holds_messages

# The kinds of column, by the words in a column's name. The first kind with a matching word is used.
_WORDS = {
    "bookkeeping": "id ids idx uid uuid guid key hash index unnamed no nr number date time timestamp created updated "
    "url link source split score scores rating count length tokens email author username model language lang "
    "metadata meta version",
    "bad": "rejected reject negative negatives neg bad wrong incorrect distractor distractors worse loser losing "
    "dispreferred non unsafe false",
    "good": "chosen preferred accepted good better winner winning",
    "unclear": "positive pos anchor choices options explanation rationale comment comments note notes feedback",
    "answer": "answer reply response resolution output completion summary translation solution assistant target",
    "class": "label class category intent sentiment team queue",
    "title": "subject title headline",
    "question": "question query prompt instruction request ask problem user human",
    "body": "body text message description content document article review sentence",
    "context": "context input",
}
_KINDS = {kind: set(words.split()) for kind, words in _WORDS.items()}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_ONE_OF_SEVERAL = re.compile(r"(?i).*(\d|[\s_][a-d])")


def suggest_mapping(values: dict[str, Any], key: str, *, only_prompts: bool = False) -> str | None:
    """Returns overrides that make the row readable, or None if none is likely right. `key` is the dataset's key."""
    kinds = {name: _kind(name) for name, value in values.items() if not isinstance(value, bytes)}
    # A cell may be empty in this row only, so a column with a recognised name is kept even if its cell is empty.
    kinds = {
        name: kind
        for name, kind in kinds.items()
        if kind != "bookkeeping" and (kind is not None or not is_blank(values[name]))
    }

    def named(*wanted: str | None) -> list[str]:
        return [name for name, kind in kinds.items() if kind in wanted]

    chats = [name for name in kinds if not isinstance(values[name], str) and holds_messages(values[name])]
    if named("bad"):
        if len(named("good")) != 1 or len(named("bad")) != 1:
            return None
        roles = {"chosen": named("good")[0], "rejected": named("bad")[0]}
        if set(roles.values()) <= set(chats) and not named("question"):
            return overrides(f"{key}.columns", **roles)
    elif answers := named("answer", "good") or ([] if chats else named("class")):
        if len(answers) > 1 or _ONE_OF_SEVERAL.fullmatch(answers[0]):
            return None
        roles = {"completion": answers[0]}
    elif chats:
        return overrides(f"{key}.columns", messages=chats[0]) if len(chats) == 1 else None
    else:
        return _without_a_named_answer(kinds, values, key, only_prompts)

    others = {name: kind for name, kind in kinds.items() if name not in roles.values() and kind != "class"}
    prompt_chats = [name for name in chats if name in others]
    if (prompt := prompt_chats[0] if len(prompt_chats) == 1 else _prompt_column(others, values)) is None:
        return None
    titles = [name for name in named("title") if name != prompt]
    if not titles or prompt_chats or re.search(r"[{}\\]", "".join([titles[0], prompt, *roles.values()])):
        return overrides(f"{key}.columns", prompt=prompt, **roles)
    templates = {role: f"{{{name}}}" for role, name in roles.items()}
    return overrides(f"{key}.format", prompt=f"{{{titles[0]}}}\\n\\n{{{prompt}}}", **templates)


def _kind(name: str) -> str | None:
    words = {word.lower() for word in _WORD.findall(name)}
    if words & {"source", "model"} and words & (_KINDS["answer"] | _KINDS["body"]):  # as in `model_response`
        words -= {"source", "model"}
    return next((kind for kind, known in _KINDS.items() if words & known), None) if words else "bookkeeping"


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and as_number(value) is None


def _prompt_column(kinds: dict[str, str | None], values: dict[str, Any]) -> str | None:
    """Returns the prompt's column. None if several could be, or if another has prose that the prompt would need."""
    texts = {name: kind for name, kind in kinds.items() if kind is not None or _is_text(values[name])}
    for wanted in (("question", "body"), (None,), ("context",), ("title",)):
        if found := [name for name, kind in texts.items() if kind in wanted]:
            prose = [name for name, kind in texts.items() if kind is None and len(values[name].split()) > 3]
            has_choices = any(name.strip().lower() in ("choices", "options") for name in texts)
            return found[0] if len({*found, *prose}) == 1 and not has_choices else None
    return None


def _without_a_named_answer(
    kinds: dict[str, str | None], values: dict[str, Any], key: str, only_prompts: bool
) -> str | None:
    if only_prompts and (prompt := _prompt_column(kinds, values)):
        return overrides(f"{key}.columns", prompt=prompt)
    names = [name for name, kind in kinds.items() if kind != "context"]
    if not all(_is_text(values[name]) for name in names):
        return None
    bodies = [name for name in names if kinds[name] != "title"]
    if len(bodies) == 1 and kinds[bodies[0]] in ("body", None) and len(names) == len(kinds):
        is_prose = kinds[bodies[0]] == "body" or len(kinds) == len(values) or " " in values[bodies[0]]
        return overrides(f"{key}.columns", text=bodies[0]) if is_prose else None
    if len(names) == 2 and kinds[names[1]] is None and kinds[names[0]] in ("question", "body", None):
        is_ordered = not any(map(_ONE_OF_SEVERAL.fullmatch, names))
        return overrides(f"{key}.columns", prompt=names[0], completion=names[1]) if is_ordered else None
    return None
