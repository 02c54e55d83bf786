"""Which rows of a file a score covers. A score of other rows than were asked for is refused, or says so."""

import numpy as np

from torchtune_neuron.config import Config
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.options import most_lost
from torchtune_neuron.utils.errors import UserError


def unscored_rows(dataset: Dataset) -> dict[str, int]:
    """How many rows are not scored, and how many only up to some turn."""
    reports = [part.store.report for part in dataset.parts]
    return {
        "rows_not_scored": sum(each.lost_rows for each in reports),
        "rows_cut_short": sum(each.cut_rows for each in reports),
    }


def require_enough_rows(dataset: Dataset, config: Config) -> None:
    """Counts the chats whose last turns do not fit as lost too, since those turns would not be judged."""
    for part, section in zip(dataset.parts, as_list(config.dataset), strict=True):
        report, most = part.store.report, most_lost(section, config)
        count = report.lost_rows + report.cut_rows
        if count / report.wanted_rows > most and (count > 1 or most == 0):
            raise UserError(
                f"{section.source}: {count:,} of {report.wanted_rows:,} rows cannot be scored to their last turn. "
                f"Raise max_seq_len if the model allows it, or max_lost_share from {most:g} to score what fits."
            )


def require_same_rows(datasets: dict[str, Dataset]) -> None:
    """Refuses models, by their names, whose tokenizers, templates or contexts keep different rows or turns."""
    has_cuts = any(unscored_rows(each)["rows_cut_short"] for each in datasets.values())
    (first, kept), *others = ((name, _kept(each, has_cuts)) for name, each in datasets.items())
    for name, theirs in others:
        if differing := sorted({row for row, _ in kept.items() ^ theirs.items()}):
            raise UserError(
                f"{first} and {name} cannot score the same rows, so their scores would not compare. Rows that differ: "
                f"{len(differing):,} (first: row {differing[0][1]}, counted from 0). Take those rows out of the file, "
                "raise max_seq_len if both models allow it, or score each model alone with --no-base."
            )


def _kept(dataset: Dataset, counts_turns: bool) -> dict[tuple[int, int], int]:
    """The scored turns of each row, by its source and its number."""
    sources = np.repeat(np.arange(len(dataset.parts)), np.diff(dataset.starts))
    return {
        row: len(dataset[index].exchanges()) if counts_turns else 1
        for index, row in enumerate(zip(sources.tolist(), dataset.rows.tolist(), strict=True))
    }
