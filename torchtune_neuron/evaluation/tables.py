"""Scores and settings as text in columns."""

from collections.abc import Iterator
from typing import Any

_STYLES = {"samples": ",", "exact_match": ".1%", "macro_f1": ".1%"}


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines)


def score_cell(scores: dict[str, Any], name: str) -> str:
    """A score, with its interval if it has one."""
    if scores.get(name) is None:
        return "-"
    style, interval = _STYLES.get(name, ".4f"), scores.get("intervals", {}).get(name)
    return format(scores[name], style) + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def score_names(results: list[dict[str, Any]]) -> list[str]:
    return list({name: None for each in results for name, value in each.items() if isinstance(value, int | float)})


def score_report(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """The lines that `tune eval` prints for its models."""
    names = score_names(list(results.values()))
    rows = [[name.replace("_", " "), *(score_cell(each, name) for each in results.values())] for name in names]
    yield table([["", *results], *rows])
    if any("intervals" in each for each in results.values()):
        yield "In brackets: 95% intervals."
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
