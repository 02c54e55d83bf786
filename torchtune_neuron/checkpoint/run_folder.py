"""A run's output folder. Only this module knows the names of the files and folders in it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtune_neuron.checkpoint.step_log import StepLog
from torchtune_neuron.config.yaml_files import read_record
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_text
from torchtune_neuron.utils.record_names import MODEL_RECORDS

RESUME_FOLDER, STATE_FILE = "resume", "state.json"  # inside a checkpoint


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run's `output_dir`, which need not exist yet, and queries about what it contains."""

    path: Path

    # Settings

    @property
    def config_file(self) -> Path:
        """The config as the user gave it."""
        return self.path / "config.yaml"

    @property
    def settings_file(self) -> Path:
        """The config with every value that the run used."""
        return self.path / "resolved.yaml"

    def has_settings(self) -> bool:
        """Whether a run has started here. The settings are the first thing that it writes."""
        return self.settings_file.is_file()

    def settings(self) -> dict[str, Any]:
        """Reads the values that the run used. Returns an empty dict if no run has started here."""
        return read_record(self.settings_file) if self.has_settings() else {}

    # Folders with weights

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def result_folders(self) -> tuple[Path, Path]:
        """The folders of the trained model, in the order in which a run writes them."""
        return self.adapter, self.final

    def results(self) -> list[Path]:
        """Returns the result folders that exist."""
        return [folder for folder in self.result_folders if folder.is_dir()]

    def result(self) -> Path | None:
        """Returns the folder of the full model, or else of the adapter. Returns None if the run has not finished."""
        return next(reversed(self.results()), None)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step_{step}"

    def epoch_export(self, epoch: int) -> Path:
        return self.path / f"epoch_{epoch}"

    def checkpoints(self) -> dict[int, Path]:
        """Returns the checkpoints that a run wrote here, by step, oldest first. Some may be damaged."""
        steps = {path: self.step_of(path.name) for path in self.model_folders()}
        return dict(sorted((step, path) for path, step in steps.items() if step is not None and self.is_ours(path)))

    def model_folders(self) -> list[Path]:
        """Returns every path that is named like a checkpoint, an epoch's export or a result, whoever wrote it."""
        return sorted(path for path in self.path.glob("*") if self.is_model_name(path.name))

    @staticmethod
    def is_model_name(name: str) -> bool:
        return bool(re.fullmatch(r"(step|epoch)_\d+|final|adapter", name))

    @staticmethod
    def step_of(name: str) -> int | None:
        """Returns the step in a checkpoint's name, or None for any other name."""
        match = re.fullmatch(r"step_(\d+)", name)
        return int(match[1]) if match else None

    @staticmethod
    def is_ours(folder: Path) -> bool:
        """Whether this package wrote the model folder. One sign is enough, since files may be missing or edited."""
        signs = (f"{RESUME_FOLDER}/{STATE_FILE}", *MODEL_RECORDS)
        if any((folder / name).exists() for name in signs):
            return True
        with suppress(UserError):
            return "by torchtune-neuron" in read_text(folder / "README.md")
        return False

    # Logs by step

    @property
    def metrics(self) -> StepLog:
        return StepLog(self.path / "metrics.jsonl")

    @property
    def val_answers(self) -> StepLog:
        return StepLog(self.path / "val_answers.jsonl")

    @property
    def rollouts(self) -> StepLog:
        return StepLog(self.path / "rollouts.jsonl")

    @property
    def training_logs(self) -> tuple[StepLog, ...]:
        return self.metrics, self.val_answers, self.rollouts

    def rewind_logs(self, step: int, checkpoint: Path | None = None) -> None:
        """Drops the training logs' lines after `step`. A killed run leaves such lines, and a resume writes them again.

        If `checkpoint` is in another run's folder, the lines are copied from that run.
        """
        earlier = RunFolder(checkpoint.parent) if checkpoint else self
        for log, source in zip(self.training_logs, earlier.training_logs, strict=True):
            log.restart_after(step, source)

    @property
    def versions(self) -> StepLog:
        """Each line records the package versions that were used from its step onwards."""
        return StepLog(self.path / "versions.jsonl")

    def record_versions(self, versions: dict[str, str], steps_done: int, checkpoint: Path | None = None) -> None:
        """Records the versions for the coming steps, unless they are the same as for the earlier steps."""
        self.versions.restart_after(steps_done, RunFolder(checkpoint.parent).versions if checkpoint else None)
        earlier = list(self.versions.lines())
        if not earlier or any(earlier[-1].get(name) != version for name, version in versions.items()):
            self.versions.append([{"step": steps_done + 1, **versions}])

    # Other files

    @property
    def curves_file(self) -> Path:
        return self.path / "curves.png"

    @property
    def reference_file(self) -> Path:
        """The reference model's log-probabilities, in preference training."""
        return self.path / "reference.safetensors"

    @property
    def result_file(self) -> Path:
        """Records the step whose weights are in the result folders."""
        return self.path / ".result.json"

    @property
    def sample_file(self) -> Path:
        """A few of the run's rows, for `tune export`."""
        return self.path / ".sample.safetensors"

    @property
    def scores_file(self) -> Path:
        """The result's scores, which `tune eval` writes."""
        return self.path / "scores.json"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    def logger_id_file(self, logger: str) -> Path:
        """Returns the file that stores the id that a tracking service gave the run."""
        return self.path / f".{logger}_run"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def ray_storage(self) -> Path:
        return self.path / "ray"

    @property
    def records(self) -> list[Path]:
        """The files that a run may write at the top of its folder. These are copied to `remote_dir`."""
        return [
            self.settings_file,
            self.config_file,
            self.versions.file,
            *(log.file for log in self.training_logs),
            self.reference_file,
            self.curves_file,
            self.result_file,
            self.sample_file,
            *map(self.logger_id_file, ("wandb", "mlflow")),
        ]

    def holds_a_run(self) -> bool:
        """Whether the folder contains weights or metrics that a new run would overwrite."""
        metrics = self.metrics.file
        return bool(self.model_folders()) or (metrics.is_file() and metrics.stat().st_size > 0)


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's `output_dir`, which contains a folder for each run."""

    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "sweep.json"

    @property
    def curves_file(self) -> Path:
        return self.path / "compare.png"

    def runs(self) -> list[RunFolder]:
        """Returns the runs that have started."""
        return [run for run in map(RunFolder, sorted(self.path.glob("*/"))) if run.has_settings()]
