"""Tracks which rows of a file a score covers. A score that leaves rows out either says so or is refused."""

import numpy as np

from torchtune_neuron.config import Config
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.data.options import max_lost_share_of
from torchtune_neuron.utils.errors import UserError


def unscored_rows(dataset: Dataset) -> dict[str, int]:
    """Counts the rows that are not scored at all, and the rows whose last turns are not scored."""
    reports = [part.store.report for part in dataset.parts]
    return {
        "rows_not_scored": sum(report.lost_rows for report in reports),
        "rows_cut_short": sum(report.cut_rows for report in reports),
    }


def require_enough_rows(dataset: Dataset, config: Config) -> None:
    """Refuses a dataset that loses too many rows. A chat whose last turns do not fit counts as lost."""
    for part, section in zip(dataset.parts, as_list(config.dataset), strict=True):
        report, allowed = part.store.report, max_lost_share_of(section, config)
        count = report.lost_rows + report.cut_rows
        if count / report.wanted_rows > allowed and (count > 1 or allowed == 0):
            raise UserError(
                f"{section.source}: {count:,} of {report.wanted_rows:,} rows cannot be scored to their last turn. "
                f"Raise max_seq_len if the model allows it, or max_lost_share from {allowed:g} to score what fits."
            )


def require_same_rows(datasets: dict[str, Dataset]) -> None:
    """Refuses to compare models whose tokenizers, templates or context lengths keep different rows or turns."""
    has_cuts = any(unscored_rows(dataset)["rows_cut_short"] for dataset in datasets.values())
    (first, kept), *others = ((name, _kept(dataset, has_cuts)) for name, dataset in datasets.items())
    for name, theirs in others:
        if differing := sorted({row for row, _ in kept.items() ^ theirs.items()}):
            raise UserError(
                f"{first} and {name} cannot score the same rows, so their scores would not be comparable. "
                f"Rows that differ: {len(differing):,} (first: row {differing[0][1]}, counted from 0). Take those "
                "rows out of the file, raise max_seq_len if both models allow it, or score each model alone with "
                "--no-base."
            )


def require_same_context(datasets: dict[str, Dataset]) -> None:
    """Refuses to compare a model that gets a `context` column in its prompt with one that does not."""
    by_rule = {dataset.kind.hides_context: name for name, dataset in datasets.items()}
    layouts = {tuple(tuple(part.store.report.shapes) for part in datasets[name].parts) for name in by_rule.values()}
    if len(layouts) > 1:
        raise UserError(
            f"{by_rule[True]} was trained by GRPO, which keeps a context or input column out of the prompt, but "
            f"{by_rule[False]} would get it, so their scores would not be comparable. To keep it out for both, add "
            "dataset.columns.context=''. To give it to both, add dataset.columns.context=NAME."
        )


def _kept(dataset: Dataset, counts_turns: bool) -> dict[tuple[int, int], int]:
    """Returns the number of scored turns of each row, keyed by (source, row number)."""
    sources = np.repeat(np.arange(len(dataset.parts)), np.diff(dataset.starts))
    return {
        row: len(dataset[index].exchanges()) if counts_turns else 1
        for index, row in enumerate(zip(sources.tolist(), dataset.rows.tolist(), strict=True))
    }
