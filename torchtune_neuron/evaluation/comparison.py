"""Compares runs side by side: the settings that differ, the scores and the curves."""

import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.step_log import numbers
from torchtune_neuron.evaluation.tables import score_cell, score_label, score_names, table
from torchtune_neuron.training.curves import HIGHER_IS_BETTER, Curve, curve_of, draw_curves, judged_by
from torchtune_neuron.training.storage.result import Result
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json_if_present, require_format, write_text
from torchtune_neuron.utils.redaction import hide

_FORMAT = 1
_BOOKKEEPING = ("output_dir", "remote_dir", "resume_from_checkpoint", "resume_with_changed")
_OTHER_MEASURES = ("val_accuracy", "val_token_loss", "val_reward")
_MAIN_SCORES = ("reward", "preference_accuracy", "exact_match", "loss")
_WIDEST_VALUE = 40
_MOST_COLUMNS = 4  # with more runs than this, each run is a row
_MOST_COLOURS = 8


class RunRecord:
    """The settings, metrics and scores that a run has written, whether or not it has finished."""

    def __init__(self, folder: Path) -> None:
        run = RunFolder(folder)
        if not run.has_settings():
            raise UserError(f"{folder} is not a run: it has no {run.settings_file.name}. Name a run's output_dir.")
        self.folder, self.settings = folder, dict(_flattened(run.settings()))
        self.metrics = list(map(numbers, run.metrics.lines()))
        result = Result.of(run)
        self.is_finished = result is not None
        self.validation = result.validation if result else {}  # for the weights in `final/`
        stored = _stored_scores(run.scores_file)
        if stored is None:
            log.warning(f"{run.scores_file} is damaged, so its scores are left out. Run `tune eval` again.")
        self.scores = stored or {}

    def curve(self, name: str) -> Curve:
        return curve_of(self.metrics, name)

    def outcome(self, common: str, *, is_brief: bool = False) -> dict[str, str]:
        """Returns the run's cells of the comparison, by label. The prefix `common` is removed from file names.

        With `is_brief`, a file gets only its two main scores.
        """
        losses = list(self.curve("loss").values())
        validated = {step: loss for step, loss in self.curve("val_loss").items() if step}  # step 0 is untrained
        last = losses[-max(1, len(losses) // 10) :]
        steps = f"{max(self.curve('step'), default=0):,}"
        found = {"steps": steps if self.is_finished else f"{steps} (unfinished)"}
        found["minutes in steps"] = f"{sum(self.curve('seconds').values()) / 60:,.1f}"
        if losses:
            found["loss, last tenth"] = f"{sum(last) / len(last):.4f}"
        if validated or self.validation:
            found["val_loss"] = f"{self.validation['val_loss']:.4f}" if "val_loss" in self.validation else "-"
        found |= {name: f"{self.validation[name]:.4f}" for name in _OTHER_MEASURES if name in self.validation}
        if validated:
            best = min(validated, key=validated.__getitem__)
            found["lowest val_loss"] = f"{validated[best]:.4f} at {best}"
        for data, scores in self.scores.items():
            names = [name for name in score_names([scores]) if name != "perplexity"]
            if is_brief:
                names = ([name for name in _MAIN_SCORES if name in names] or names)[:2]
            found |= {f"{score_label(name)} on {data.removeprefix(common)}": score_cell(scores, name) for name in names}
        return found


def record_scores(folder: Path, source: str, options: list[str], scores: dict[str, Any]) -> None:
    """Stores `tune eval`'s scores in a run's folder, under the dataset and the options that they were computed with."""
    file = RunFolder(folder).scores_file
    stored, path = _stored_scores(file), Path(source).expanduser().resolve()
    data = hide(" ".join([str(path) if path.exists() else source, *sorted(options)]))
    entries = stored or {}
    earlier, measured = entries.get(data, {}), {name: value for name, value in scores.items() if value is not None}
    intervals = earlier.get("intervals", {}) | scores.get("intervals", {})
    entries[data] = scores | earlier | measured | {"intervals": intervals, "folder": str(path.parent)}
    try:
        if stored is None:
            aside = file.rename(file.with_name(f"{file.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}"))
            log.warning(f"{file} is damaged, and was renamed to {aside.name}.")
        write_text(file, json.dumps({"format_version": _FORMAT, "scores": entries}, indent=2) + "\n")
    except OSError as error:
        log.warning(f"Cannot write to {folder} ({error.strerror}), so `tune compare` will not show these scores.")


def short_names(folders: Sequence[str | Path]) -> list[str]:
    """Returns each path relative to the folder that contains them all."""
    paths = [os.path.abspath(folder) for folder in folders]
    if len(set(paths)) < len(paths):
        raise UserError("A run is named twice.")
    common = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, common) for path in paths]


def comparison(runs: list[RunRecord], measure: str | None = None) -> str:
    """Returns a table with a column for each run. Many runs get a row each instead, ordered by `measure`."""
    if len(runs) > _MOST_COLUMNS:
        runs = _ordered(runs, measure)
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in _BOOKKEEPING)
    values = {key: [run.settings.get(key) for run in runs] for key in keys}
    rows = [[key, *_shown(row)] for key, row in values.items() if any(value != row[0] for value in row)]
    folders = [
        os.path.abspath(entry["folder"]) for run in runs for data, entry in run.scores.items() if os.path.isabs(data)
    ]
    common = os.path.join(os.path.commonpath(folders or ["."]), "")
    outcomes = [run.outcome(common, is_brief=len(runs) > _MOST_COLUMNS) for run in runs]
    names = dict.fromkeys(name for outcome in outcomes for name in outcome)
    scores = [[name, *(outcome.get(name, "-") for outcome in outcomes)] for name in names]
    labels = ["", *short_names([run.folder for run in runs])]
    if len(runs) <= _MOST_COLUMNS:
        return table([labels, *rows, [""] * (len(runs) + 1), *scores])
    # The names come last, as a sweep's are long and repeat the settings.
    return table([list(row) for row in zip(*rows, *scores, ["run", *labels[1:]], strict=True)])


def draw_comparison(runs: list[RunRecord], picture: Path, measure: str | None = None) -> None:
    """Draws the runs' curves. Of many runs, the first few by `measure` are named, and the others are grey."""
    logged = [set(run.metrics[0]) for run in runs if run.metrics]
    judged = judged_by(set.intersection(*logged) if logged else ())
    names = (judged[0], *(f"val_{name}" for name in judged), "lr")
    measures = [name for name in names if any(run.curve(name) for run in runs)] or judged[:1]
    if len(runs) > _MOST_COLUMNS:
        runs = _ordered(runs, measure)
    labelled = dict(zip(short_names([run.folder for run in runs]), runs, strict=True))
    panels = {name: {label: run.curve(name) for label, run in labelled.items()} for name in measures}
    try:
        picture.parent.mkdir(parents=True, exist_ok=True)
        draw_curves(panels, picture, list(labelled)[:_MOST_COLOURS])
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot draw {picture}: {error}.") from None


def _ordered(runs: list[RunRecord], measure: str | None) -> list[RunRecord]:
    """Returns the runs from the best final value of a validation metric to the worst. The default is val_loss."""
    sign, name = -1 if measure in HIGHER_IS_BETTER else 1, measure or "val_loss"
    return sorted(runs, key=lambda run: sign * run.validation[name] if name in run.validation else math.inf)


def _stored_scores(file: Path) -> dict[str, Any] | None:
    """Returns the stored scores by dataset, or None if the file is damaged."""
    try:
        stored = read_json_if_present(file)
    except UserError:
        return None
    if type(version := stored.get("format_version", _FORMAT)) is not int or version < 1:
        return None
    require_format(stored, _FORMAT, file)
    scores = stored.get("scores", {})
    return scores if isinstance(scores, dict) and all(map(_are_scores, scores.values())) else None


def _are_scores(entry: Any) -> bool:
    if not (isinstance(entry, dict) and isinstance(entry.get("folder"), str)):
        return False
    intervals = entry.get("intervals", {})
    return isinstance(intervals, dict) and all(
        not ends or (isinstance(ends, list) and len(ends) == 2 and all(type(end) in (int, float) for end in ends))
        for ends in intervals.values()
    )


def _flattened(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        yield from _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def _shown(values: list[Any]) -> list[str]:
    """Formats values as table cells. Long values are shown from just before the point where they first differ."""
    texts = ["-" if x is None else x if isinstance(x, str) and x.isprintable() else json.dumps(x) for x in values]
    if max(map(len, texts)) <= _WIDEST_VALUE:
        return texts
    start = max(0, len(os.path.commonprefix(texts)) - 10)
    before = "..." if start else ""
    return [before + x[start : start + _WIDEST_VALUE] + ("..." if x[start + _WIDEST_VALUE :] else "") for x in texts]
