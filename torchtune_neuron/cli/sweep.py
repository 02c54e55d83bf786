"""Run a recipe over a grid of settings, and name the best by validation."""

import argparse

from torchtune_neuron.errors import TuneError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "tune sweep [torchrun flags] RECIPE [--config NAME_OR_FILE] [key=value ...] key=A,B ..."
    parser.epilog = "After an interruption, the same command carries on."
    parser.add_argument("recipe", help="a name from `tune ls`, or a Python file")
    parser.add_argument("--config", help="a YAML file, or a name from `tune ls`")
    parser.add_argument("overrides", nargs="*", metavar="key=A,B")


def run(arguments: list[str]) -> None:
    from torchtune_neuron.evaluation.comparison import RunRecord, comparison, draw_comparison
    from torchtune_neuron.launcher.sweep import Sweep

    sweep = Sweep(arguments)
    if not (finished := sweep.run()):
        raise TuneError("No run of the sweep finished.")
    runs = [RunRecord(point.folder) for point in finished]
    draw_comparison(runs, sweep.folder / "compare.png")
    losses = [float("inf") if (loss := each.final_val_loss()) is None else loss for each in runs]
    best = finished[losses.index(min(losses))]
    print(comparison(runs))
    if failed := len(sweep.points) - len(finished):
        print(f"\n{failed} of {len(sweep.points)} runs failed, and are left out.")
    print(f"\nBest by val_loss ({min(losses):.4f}): {' '.join(best.own)}\n{best.folder}")
