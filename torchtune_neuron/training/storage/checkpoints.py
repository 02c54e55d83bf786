"""Which checkpoint a run goes on from. A damaged one is passed over."""

import re
from pathlib import Path
from typing import NamedTuple

from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from torchtune_neuron.checkpoint.folders import is_own_file
from torchtune_neuron.checkpoint.reading import StoredTensors
from torchtune_neuron.config import Config
from torchtune_neuron.optim.adamw import MOMENTS
from torchtune_neuron.training.storage.output import checkpoints, holds_a_run, refuse_foreign_files
from torchtune_neuron.training.storage.state import RESUME_FOLDER, STATE_FILE, STATE_FORMAT, TrainerState
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json
from torchtune_neuron.utils.hub import WEIGHT_FILES


class Start(NamedTuple):
    checkpoint: Path | None = None  # or an `adapter/` that was never merged
    damaged: tuple[tuple[Path, str], ...] = ()  # the later ones in the output folder, each with what is wrong


def find_start(config: Config, folder: Path) -> Start:
    """Finds the checkpoint to go on from, and refuses a folder whose contents the run would overwrite."""
    asked = config.resume_from_checkpoint
    refuse_foreign_files(folder)
    if asked is True:
        return _newest_start(folder) or _without_checkpoint(config, folder)
    checkpoint = Path(asked).expanduser().resolve() if asked else None
    if (
        checkpoint
        and re.fullmatch(r"step_\d+", checkpoint.name)
        and checkpoint.is_dir()
        and (fault := damage(checkpoint))
    ):
        raise UserError(f"{checkpoint} is damaged: {fault}. Set resume_from_checkpoint to true, or to another step_N.")
    if checkpoint and checkpoint in checkpoints(folder).values():
        if (start := _newest_start(folder)) and start.checkpoint == checkpoint:
            return start
        raise UserError(
            f"{folder} holds checkpoints after {checkpoint.name}. Give a new output_dir, so that they stay."
        )
    if holds_a_run(folder) and not (checkpoint and checkpoint.parent == folder):
        raise UserError(f"{folder} holds another run. Choose a new output_dir, or set resume_from_checkpoint=true.")
    return Start(checkpoint)


def keeps_best(config: Config) -> bool:
    """Whether the final model is the one with the lowest validation loss, whose checkpoint must then stay."""
    return bool(config.load_best_model_at_end or config.early_stopping_patience)


def damage(checkpoint: Path) -> str | None:
    """What is missing or cut short in it. Files are opened, and their tensors are not read."""
    resume = checkpoint / RESUME_FOLDER
    is_adapter = any(is_own_file(file.name) for file in checkpoint.glob("adapter_*"))
    try:
        version = read_json(resume / STATE_FILE).get("format_version")
        if type(version) is int and version > STATE_FORMAT:
            return None  # it is refused by name when it is read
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
    except UserError as error:
        return re.sub(r"\. Download .*|\.$", "", str(error))
    return None


def newest_whole(folder: Path) -> Path | None:
    return next((each for each in reversed(checkpoints(folder).values()) if not damage(each)), None)


def _newest_start(folder: Path) -> Start | None:
    damaged: list[tuple[Path, str]] = []
    for checkpoint in reversed(checkpoints(folder).values()):
        if not (fault := damage(checkpoint)):
            return Start(checkpoint, tuple(damaged))
        damaged.append((checkpoint, fault))
    if damaged:
        raise UserError(
            f"{folder} holds no whole checkpoint: {damaged[0][1]}. Restore that file, or choose a new output_dir."
        )
    return None


def _without_checkpoint(config: Config, folder: Path) -> Start:
    has_final, has_adapter = ((folder / name).is_dir() for name in ("final", "adapter"))
    if has_adapter and not has_final and config.lora and config.lora.merge:
        return Start(folder / "adapter")
    if has_final or has_adapter:
        raise UserError(f"{folder} holds a finished run, and no checkpoint to go on from. Choose a new output_dir.")
    return Start()
