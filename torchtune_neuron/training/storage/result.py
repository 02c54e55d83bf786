"""`.result.json`: which step's weights are in a run's `final/` and `adapter/`, and their validation metrics."""

import dataclasses
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.step_log import numbers
from torchtune_neuron.config.yaml_files import read_record
from torchtune_neuron.training.storage.state import TrainerState, are_settings
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json, read_text, write_json

_FORMAT = 1


@dataclass(frozen=True)
class Result:
    step: int | None  # the step that the weights come from
    validation: dict[str, float]  # val_loss and the other validation metrics at that step
    run_id: str = ""
    inputs: dict[str, str] = field(default_factory=dict)  # as in `state.json`
    total_steps: int = 0  # that the run was to train, if that is recorded

    def write(self, run: RunFolder) -> None:
        write_json(run.result_file, {"format_version": _FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def of(cls, run: RunFolder) -> "Result | None":
        """Returns None for an unfinished run. If the file is missing or damaged, the model card supplies the step."""
        if not (folders := run.results()):
            return None
        with suppress(UserError):
            stored = read_json(run.result_file)
            kinds = {"step": int, "validation": dict, "run_id": str, "inputs": dict}
            if stored.get("format_version") == _FORMAT and all(type(stored.get(key)) is kinds[key] for key in kinds):
                total = stored["total_steps"] if type(stored.get("total_steps")) is int else 0
                return cls(stored["step"], numbers(stored["validation"]), stored["run_id"], stored["inputs"], total)
        step = next(filter(None, (card_counts(folder)[0] for folder in folders)), None)
        return cls(step, validation_at(run, step))


def validation_at(run: RunFolder, step: int | None) -> dict[str, float]:
    lines = (numbers(line) for line in run.metrics.lines() if line["step"] == step)
    return {name: value for line in lines for name, value in line.items() if name.startswith("val_")}


def card_counts(folder: Path) -> tuple[int | None, int | None]:
    """Returns the numbers of steps and of samples that a folder's model card states.

    Release 24f3eff wrote them nowhere else: its runs have no `.result.json`, and its checkpoints no digest of the data.
    Without the steps, such a run's `final/` could not be matched to its `val_loss`. Without the samples, resuming it on
    other data could go unnoticed. The pattern matches that release's wording. Later runs record both facts as data.
    """
    with suppress(UserError):
        if found := re.search(r" for (\d[\d,]*) steps on (\d[\d,]*)?", read_text(folder / "README.md")):
            steps, samples = (int(text.replace(",", "")) if text else None for text in found.groups())
            return steps, samples
    return None, None


def state_of_finished_run(run: RunFolder) -> TrainerState:
    """Rebuilds the state of a run that kept no checkpoint, from its logs and settings."""
    result, settings = Result.of(run) or Result(None, {}), read_record(run.settings_file)
    if not are_settings(settings):
        raise UserError(f"{run.settings_file} is damaged. Restore it, or choose a new output_dir.")
    last = max((line["step"] for line in run.metrics.lines()), default=0)
    return TrainerState(
        step=max(last, result.step or 0),
        run_id=result.run_id,
        settings=settings,
        inputs=result.inputs,
        best_step=result.step,
        is_finished=True,
    )


def extended_state(finished: TrainerState, run: RunFolder, total_steps: int) -> TrainerState | None:
    """Returns the state from which to train a finished run's result further, if `total_steps` are more than it had."""
    result = Result.of(run)
    if result is None or result.step is None or total_steps <= (result.total_steps or finished.step):
        return None
    planned = result.total_steps or finished.step
    return dataclasses.replace(finished, step=result.step, total_steps=planned, best_step=None, is_finished=False)
