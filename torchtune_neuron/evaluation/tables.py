"""Scores and settings as text in columns."""

from collections.abc import Iterator
from typing import Any

from torchtune_neuron.utils.errors import printable

_STYLES = {"exact_match": ".1%", "macro_f1": ".1%"}
_SHOWN_UNLESS_ZERO = ("rows_not_scored", "rows_cut_short", "cut_off", "cut_off_in_thought")


def table(rows: list[list[str]]) -> str:
    rows = [[printable(cell, one_line=True) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def score_cell(scores: dict[str, Any], name: str) -> str:
    """A score, with its interval if it has one."""
    if scores.get(name) is None:
        return "-"
    style = _STYLES.get(name, "," if isinstance(scores[name], int) else ".4f")
    interval = scores.get("intervals", {}).get(name)
    return format(scores[name], style) + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def score_names(results: list[dict[str, Any]]) -> list[str]:
    """The scores to show. Counts that say nothing are left out."""

    def is_shown(name: str, scores: dict[str, Any]) -> bool:
        if name == "replies":
            return bool(scores[name] != scores.get("samples"))
        return isinstance(scores[name], int | float) and not (name in _SHOWN_UNLESS_ZERO and scores[name] == 0)

    return list({name: None for each in results for name in each if is_shown(name, each)})


def score_report(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """The lines that `tune eval` prints for its models."""
    names = score_names(list(results.values()))
    rows = [[name.replace("_", " "), *(score_cell(each, name) for each in results.values())] for name in names]
    yield table([["", *results], *rows])
    if any("intervals" in each for each in results.values()):
        yield "In brackets: 95% intervals."
    if any(each.get("cut_off_in_thought") for each in results.values()):
        yield "A reply that is cut off in its thought has no answer, and is wrong. --thought-tokens gives more room."
    for model, scores in results.items():
        if model != "base" and scores.get("confusions"):
            yield f"\nWorst classes of {model}:"
            worst = scores["worst_classes"]
            yield table(
                [["", repr(x["label"]), f"F1 {x['f1']:.0%}", f"{x['right']} of {x['rows']} right"] for x in worst]
            )
            yield "Commonest confusions:"
            mixed = scores["confusions"]
            yield table(
                [["", f"{x['rows']} x", repr(x["expected"]), f"answered {x['generated'][:60]!r}"] for x in mixed]
            )
