"""Compare runs side by side: the settings that differ, their scores, and a plot of their curves."""

import argparse
from pathlib import Path

from torchtune_neuron.utils.console import log, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's output_dir, or a folder of runs")
    parser.add_argument("--output", type=Path, default=Path("compare.png"), help="the plot (default: compare.png)")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.checkpoint.run_folder import RunFolder, SweepFolder
    from torchtune_neuron.evaluation.comparison import RunRecord, comparison, draw_comparison

    runs: list[RunRecord] = []
    for folder in map(Path.expanduser, arguments.runs):
        inside = [] if RunFolder(folder).has_settings() else SweepFolder(folder).runs()
        runs += map(RunRecord, [member.path for member in inside] or [folder])
    show(comparison(runs))
    picture = arguments.output if arguments.output.suffix else Path(f"{arguments.output}.png")
    draw_comparison(runs, picture)
    log.info(f"Saved {picture}")
