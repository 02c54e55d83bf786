"""Plots metrics against steps, for one run or for several side by side."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torchtune_neuron.utils.files import atomic_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curve = dict[float, float]  # the value at each step
Panels = dict[str, dict[str, Curve]]  # each plot's curves by label, by the plot's title

INITIAL = "initial_"  # in step 1's line, the prefix of a metric that was measured before training
HIGHER_IS_BETTER = ("val_accuracy", "val_reward")
_MOST_MARKERS = 30
_MOST_POINTS = 1000  # of a curve as it is drawn; a longer one is averaged


def curve_of(lines: Iterable[dict[str, float]], name: str) -> Curve:
    """Returns one metric of a log, at the steps that logged it. Step 0 is the model before training."""
    curve: Curve = {}
    for line in lines:
        if INITIAL + name in line:
            curve[0] = line[INITIAL + name]
        if name in line and "step" in line:
            curve[line["step"]] = line[name]
    return curve


def judged_by(names: Collection[str]) -> list[str]:
    """Returns which of a run's metrics show whether it learns, the most telling first."""
    if "reward" in names:  # in RL the loss stays near 0, whether or not the model learns
        return ["reward"]
    return ["loss", *(name for name in ("accuracy", "margin", "token_loss") if name in names)]


def panels_of(lines: list[dict[str, float]]) -> Panels:
    """Returns the plots of one run."""
    panels = {name: {"training": curve_of(lines, name)} for name in (*judged_by(lines[0]), "lr", "grad_norm")}
    for name, curves in panels.items():
        if validation := curve_of(lines, f"val_{name}"):
            curves["validation"] = validation
    return panels


def figure_of(panels: Panels, named: list[str] | None = None) -> "Figure":
    """Draws the plots, three to a row. A label keeps one colour. If `named` is given, other labels are grey."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = -(-len(panels) // columns)
    labels = named or list(dict.fromkeys(label for curves in panels.values() for label in curves))
    longest = max(map(len, labels), default=0)
    legend_columns = max(1, min(4, len(labels), 50 * columns // (longest + 8)))
    height = 3.3 * rows + 0.25 * -(-(len(labels) + 1) // legend_columns)
    figure, drawn = Figure(figsize=(4.2 * columns, height), layout="constrained"), {}
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        for label, curve in curves.items():
            if label in labels:
                style, colour = "o-" if len(curve) < _MOST_MARKERS else "-", f"C{labels.index(label)}"
                (drawn[label],) = axes.plot(*_points(curve), style, color=colour, markersize=3)
            else:
                (drawn["other runs"],) = axes.plot(*_points(curve), color="0.82", linewidth=0.7, zorder=1)
    shown = [label for label in dict.fromkeys((*labels, "other runs")) if label in drawn]
    names = [label.replace("$", r"\$") for label in shown]  # matplotlib reads $ as the start of a formula
    lines = [drawn[label] for label in shown]
    figure.legend(lines, names, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def draw_curves(panels: Panels, picture: Path, named: list[str] | None = None) -> None:
    figure = figure_of(panels, named)
    with atomic_file(picture) as partial:
        figure.savefig(partial, dpi=110, format=picture.suffix.removeprefix("."))


def _points(curve: Curve) -> tuple[list[float], list[float]]:
    """Returns a curve's steps and values. A long one is shortened by averaging neighbours."""
    size = max(1, -(-len(curve) // _MOST_POINTS))
    steps, values = list(curve), list(curve.values())
    groups = [values[start : start + size] for start in range(0, len(values), size)]
    return steps[::size], [sum(group) / len(group) for group in groups]
