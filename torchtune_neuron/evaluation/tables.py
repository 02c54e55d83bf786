"""Formats scores and settings as text tables."""

from collections.abc import Iterator
from typing import Any

from torchtune_neuron.utils.errors import printable

_SHARES = ("exact_match", "macro_f1", "valid_json", "right_tool", "right_arguments", "needless_call")
_FIELD, _MOST_FIELDS = "fields.", 20
_PREFERENCES = {
    "reference": "log-probability over that of the DPO reference",
    "likelihood": "mean log-probability per token",
    "score": "the reward model's score",
}
_SHOWN_UNLESS_ZERO = ("rows_not_scored", "rows_cut_short", "cut_off", "cut_off_in_thought", "not_rewarded")


def table(rows: list[list[str]]) -> str:
    rows = [[printable(cell, one_line=True) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def score_label(name: str) -> str:
    return f"field {name.removeprefix(_FIELD)}" if name.startswith(_FIELD) else name.replace("_", " ")


def score_cell(scores: dict[str, Any], name: str) -> str:
    """Formats a score, with its confidence interval if it has one."""
    if (value := _flat(scores).get(name)) is None:
        return "-"
    is_share = name in _SHARES or name.startswith(_FIELD) or "accuracy" in name
    style = ".1%" if is_share else "," if isinstance(value, int) else ".4f"
    interval = scores.get("intervals", {}).get(name)
    return format(value, style) + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def score_names(results: list[dict[str, Any]]) -> list[str]:
    """Returns the names of the scores to show, leaving out counts that are zero or redundant.

    Of very many fields, only the last model's worst are shown.
    """

    def is_shown(name: str, scores: dict[str, Any]) -> bool:
        if name == "replies":
            return bool(scores[name] != scores.get("samples"))
        return isinstance(scores[name], int | float) and not (name in _SHOWN_UNLESS_ZERO and scores[name] == 0)

    flat = list(map(_flat, results))
    names = list({name: None for scores in flat for name in scores if is_shown(name, scores)})
    fields = [name for name in names if name.startswith(_FIELD)]
    hidden = set(sorted(fields, key=lambda name: flat[-1].get(name, 1))[_MOST_FIELDS:])
    return [name for name in names if name not in hidden]


def _flat(scores: dict[str, Any]) -> dict[str, Any]:
    """Returns the scores with an entry for each field, named as its interval is."""
    flat: dict[str, Any] = {}
    for name, value in scores.items():
        has_fields = name == "fields" and isinstance(value, dict)
        flat |= {_FIELD + field: accuracy for field, accuracy in value.items()} if has_fields else {name: value}
    return flat


def score_report(by_dataset: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    """Yields the lines that `tune eval` prints, given the scores of each model on each dataset."""
    rows = [["", *next(iter(by_dataset.values()))]]
    for data, results in by_dataset.items():
        indent = "  " if len(by_dataset) > 1 else ""
        if indent:
            rows.append([data, *("" for _ in results)])
        for name in score_names(list(results.values())):
            rows.append([indent + score_label(name), *(score_cell(scores, name) for scores in results.values())])
    yield table(rows)
    yield from _notes([(model, scores) for results in by_dataset.values() for model, scores in results.items()])
    for data, results in by_dataset.items():
        yield from _worst_classes(results, f" on {data}" if len(by_dataset) > 1 else "")


def _notes(results: list[tuple[str, dict[str, Any]]]) -> Iterator[str]:
    if any("intervals" in scores for _, scores in results):
        yield "In brackets: 95% intervals."
    if any(scores.get("cut_off_in_thought") for _, scores in results):
        yield "A reply that is cut off while reasoning has no answer, and counts as wrong. Try more --thought-tokens."
    if any(len(scores.get("fields", ())) > _MOST_FIELDS for _, scores in results):
        yield f"The {_MOST_FIELDS} worst fields are shown. --json has them all."
    for way, meaning in _PREFERENCES.items():
        if models := {model: None for model, scores in results if scores.get("preference_by") == way}:
            yield f"Preference accuracy of {', '.join(models)}: by {meaning}."


def _worst_classes(results: dict[str, dict[str, Any]], place: str) -> Iterator[str]:
    for model, scores in results.items():
        if model != "base" and scores.get("confusions"):
            yield f"\nWorst classes of {model}{place}:"
            worst = scores["worst_classes"]
            yield table(
                [["", repr(x["label"]), f"F1 {x['f1']:.0%}", f"{x['right']} of {x['rows']} right"] for x in worst]
            )
            yield "Most common confusions:"
            mixed = scores["confusions"]
            yield table(
                [["", f"{x['rows']} x", repr(x["expected"]), f"answered {x['generated'][:60]!r}"] for x in mixed]
            )
