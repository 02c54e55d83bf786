"""Plots metrics against steps, for one run or for several side by side."""

from collections.abc import Iterable
from pathlib import Path

from torchtune_neuron.utils.files import atomic_file

Curve = dict[float, float]  # the value at each step

_MOST_MARKERS = 30


def curve_of(lines: Iterable[dict[str, float]], name: str) -> Curve:
    """Returns one metric of a log, at the steps that logged it."""
    return {line["step"]: line[name] for line in lines if name in line and "step" in line}


def draw_curves(panels: dict[str, dict[str, Curve]], picture: Path) -> None:
    """Saves a row of plots. `panels` maps each plot's title to its curves by label. A label keeps one colour."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2 * len(panels), 3.6), layout="constrained")
    labels = list(dict.fromkeys(label for curves in panels.values() for label in curves))
    drawn = {}
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.set(title=title, xlabel="step")
        for label, curve in curves.items():
            style, colour = "o-" if len(curve) < _MOST_MARKERS else "-", f"C{labels.index(label)}"
            (drawn[label],) = axes.plot(list(curve), list(curve.values()), style, color=colour, markersize=3)
    names = [label.replace("$", r"\$") for label in drawn]  # matplotlib reads $ as the start of a formula
    figure.legend(list(drawn.values()), names, loc="outside lower center", ncols=min(4, len(names)), frameon=False)
    with atomic_file(picture) as partial:
        figure.savefig(partial, dpi=110, format=picture.suffix.removeprefix("."))
