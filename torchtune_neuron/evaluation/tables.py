"""Formats scores and settings as text tables."""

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
    """Formats a score, with its confidence interval if it has one."""
    if scores.get(name) is None:
        return "-"
    style = _STYLES.get(name, "," if isinstance(scores[name], int) else ".4f")
    interval = scores.get("intervals", {}).get(name)
    return format(scores[name], style) + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def score_names(results: list[dict[str, Any]]) -> list[str]:
    """Returns the names of the scores to show, leaving out counts that are zero or redundant."""

    def is_shown(name: str, scores: dict[str, Any]) -> bool:
        if name == "replies":
            return bool(scores[name] != scores.get("samples"))
        return isinstance(scores[name], int | float) and not (name in _SHOWN_UNLESS_ZERO and scores[name] == 0)

    return list({name: None for scores in results for name in scores if is_shown(name, scores)})


def score_report(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yields the lines that `tune eval` prints for its models."""
    names = score_names(list(results.values()))
    rows = [[name.replace("_", " "), *(score_cell(scores, name) for scores in results.values())] for name in names]
    yield table([["", *results], *rows])
    if any("intervals" in scores for scores in results.values()):
        yield "In brackets: 95% intervals."
    if any(scores.get("cut_off_in_thought") for scores in results.values()):
        yield "A reply that is cut off while reasoning has no answer, and counts as wrong. Try more --thought-tokens."
    for model, scores in results.items():
        if model != "base" and scores.get("confusions"):
            yield f"\nWorst classes of {model}:"
            worst = scores["worst_classes"]
            yield table(
                [["", repr(x["label"]), f"F1 {x['f1']:.0%}", f"{x['right']} of {x['rows']} right"] for x in worst]
            )
            yield "Most common confusions:"
            mixed = scores["confusions"]
            yield table(
                [["", f"{x['rows']} x", repr(x["expected"]), f"answered {x['generated'][:60]!r}"] for x in mixed]
            )
