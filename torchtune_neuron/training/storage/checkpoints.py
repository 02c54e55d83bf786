"""Finds the checkpoint that a run resumes from, skipping damaged ones."""

from pathlib import Path
from typing import NamedTuple

from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from torchtune_neuron.checkpoint.folders import is_own_file
from torchtune_neuron.checkpoint.reading import StoredTensors
from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, STATE_FILE, RunFolder
from torchtune_neuron.config import Config
from torchtune_neuron.optim.adamw import MOMENTS
from torchtune_neuron.training.storage.output import refuse_foreign_files
from torchtune_neuron.training.storage.state import STATE_FORMAT, TrainerState
from torchtune_neuron.utils.errors import DamagedFileError, UserError
from torchtune_neuron.utils.files import read_json
from torchtune_neuron.utils.hub import WEIGHT_FILES


class Start(NamedTuple):
    checkpoint: Path | None = None  # or the `adapter/` or `final/` of a finished run
    damaged: tuple[tuple[Path, str], ...] = ()  # the newer, damaged checkpoints, each with what is wrong

    @property
    def is_result(self) -> bool:
        """Whether the start is a finished run's model, which has no optimizer state."""
        run = RunFolder(self.checkpoint.parent) if self.checkpoint else None
        return run is not None and run.has_settings() and self.checkpoint in run.results()


def find_start(config: Config, folder: Path) -> Start:
    """Finds the checkpoint to resume from. Refuses a folder whose contents the run would overwrite."""
    requested, run = config.resume_from_checkpoint, RunFolder(folder)
    refuse_foreign_files(folder)
    if requested is True:
        return _newest_start(run) or _without_checkpoint(run)
    checkpoint = Path(requested).expanduser().resolve() if requested else None
    if checkpoint and (other := RunFolder(checkpoint)).has_settings():
        checkpoint = newest_intact(other) or _without_checkpoint(other).checkpoint
        if checkpoint is None:
            raise UserError(f"The run in {other.path} has no checkpoint and no finished model to resume from.")
    if (
        checkpoint
        and run.step_of(checkpoint.name) is not None
        and checkpoint.is_dir()
        and (fault := damage(checkpoint))
    ):
        raise UserError(f"{checkpoint} is damaged: {fault} Set resume_from_checkpoint to true, or to another step_N.")
    if checkpoint and checkpoint in run.checkpoints().values():
        if (start := _newest_start(run)) and start.checkpoint == checkpoint:
            return start
        raise UserError(
            f"{folder} has checkpoints after {checkpoint.name}. Choose a new output_dir, so that they are kept."
        )
    if run.holds_a_run() and not (checkpoint and checkpoint.parent == folder):
        raise UserError(f"{folder} contains another run. Choose a new output_dir, or set resume_from_checkpoint=true.")
    return Start(checkpoint)


def keeps_best(config: Config) -> bool:
    """Returns whether the final model is the one with the lowest validation loss, whose checkpoint must be kept."""
    return bool(config.load_best_model_at_end or config.early_stopping_patience)


def keeps_last_step(config: Config) -> bool:
    """Returns whether a finished run keeps a checkpoint of its last step, to be extended from. LoRA's is small."""
    return bool(config.lora) and not config.save_only_model


def damage(checkpoint: Path) -> str | None:
    """Returns a sentence that says what is missing or truncated in a checkpoint, or None. It reads no tensor."""
    resume = checkpoint / RESUME_FOLDER
    is_adapter = any(is_own_file(file.name) for file in checkpoint.glob("adapter_*"))
    try:
        version = read_json(resume / STATE_FILE).get("format_version")
        if type(version) is int and version > STATE_FORMAT:
            return None  # a newer format is not damage, and gets its own error when it is read
        state = TrainerState.read(checkpoint)
        read_json(checkpoint / (ADAPTER_CONFIG if is_adapter else "config.json"))
        StoredTensors.find(checkpoint, [ADAPTER_WEIGHTS] if is_adapter else WEIGHT_FILES)
        for kind in MOMENTS if str(state.optimizer).startswith("AdamW") else ():
            StoredTensors.find(resume, [f"{kind}.safetensors"])
        for file in (*resume.glob("*"), *checkpoint.glob("adapter_*.json")):
            if is_own_file(file.relative_to(checkpoint).as_posix()):
                if file.suffix == ".json":
                    read_json(file)
                else:
                    StoredTensors([file])
    except DamagedFileError as error:
        return error.fault
    except UserError as error:
        return str(error)
    return None


def newest_intact(run: RunFolder) -> Path | None:
    return next((checkpoint for checkpoint in reversed(run.checkpoints().values()) if not damage(checkpoint)), None)


def _newest_start(run: RunFolder) -> Start | None:
    damaged: list[tuple[Path, str]] = []
    for checkpoint in reversed(run.checkpoints().values()):
        if not (fault := damage(checkpoint)):
            return Start(checkpoint, tuple(damaged))
        damaged.append((checkpoint, fault))
    if damaged:
        raise UserError(
            f"{run.path} has no intact checkpoint: {damaged[0][1]} Restore that file, or choose a new output_dir."
        )
    return None


def _without_checkpoint(run: RunFolder) -> Start:
    """Returns the finished model to go on from, if there is one. With LoRA, that is the adapter."""
    return Start(next(iter(run.results()), None))
