"""Run a recipe over a grid of settings, and report the best run by validation."""

import argparse

from torchtune_neuron.cli.arguments import add_overrides, add_recipe
from torchtune_neuron.utils.console import show
from torchtune_neuron.utils.errors import TuneError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tune sweep [torchrun flags] [RECIPE] [--config NAME_OR_FILE] [key=value ...] key=A,B ..."
    parser.epilog = "After an interruption, run the same command to continue."
    add_recipe(parser)
    add_overrides(parser, "key=A,B", "config keys; commas separate values to try")


def run(arguments: list[str]) -> None:
    from torchtune_neuron.checkpoint.run_folder import SweepFolder
    from torchtune_neuron.evaluation.comparison import RunRecord, comparison, draw_comparison
    from torchtune_neuron.launcher.sweep import Sweep

    sweep = Sweep(arguments)
    if not (finished := sweep.run()):
        raise TuneError("No run of the sweep finished.")
    runs = [RunRecord(point.folder) for point in finished]
    measure = sweep.measure
    draw_comparison(runs, SweepFolder(sweep.folder).curves_file, measure.name)
    show(comparison(runs, measure.name))
    if failed := len(sweep.points) - len(finished):
        show(f"\n{failed} of {len(sweep.points)} runs failed, and are left out.")
    values = {index: run.validation[measure.name] for index, run in enumerate(runs) if measure.name in run.validation}
    if not values:
        reason = measure.reason if measure.name is None else f"none has a {measure.name}"
        show(f"\nNo run is named the best, since {reason}. Score them on one file with `tune eval`.")
        return
    top = measure.best(values.values())
    best = [finished[index] for index, value in values.items() if value == top]
    show(f"\nThe runs are judged by {measure.name}, since {measure.reason}." if measure.reason else "")
    for point in best:
        show(f"{'Best' if len(best) == 1 else 'Tied for best'} by {measure.name} ({top:.4f}): {' '.join(point.own)}")
        show(str(point.folder))
