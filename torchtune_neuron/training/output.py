"""The output folder: who may write to it, and what it already holds."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from torchtune_neuron.config import Config
from torchtune_neuron.config.typed import unstructure
from torchtune_neuron.config.yaml_files import escaped, read_record, to_yaml
from torchtune_neuron.errors import UserError
from torchtune_neuron.files import read_json, read_text, require_format, write_json, write_text
from torchtune_neuron.redaction import hidden

STATE_FORMAT = 1
RESUME_FOLDER, STATE_FILE = "resume", "state.json"
SCORES_FILE = "scores.json"  # of `final/`, from `tune eval`
_LOCK_SECONDS = 2  # for a process that is still dying


@dataclass
class TrainerState:
    """What a checkpoint holds besides tensors."""

    step: int = 0
    run_id: str = ""  # random, and kept across resumes
    settings: dict[str, Any] = field(default_factory=dict)  # the resolved config
    data: str = ""  # a fingerprint
    total_steps: int = 0
    optimizer: str | None = None  # its name, if its state was saved
    optimizer_starts_after: int = 0  # the step of a model-only checkpoint that the run went on from
    loss_scale: float = 1.0
    steps_at_this_scale: int = 0
    owes_validation: bool = False
    best_step: int | None = None
    best_loss: float | None = None
    validations_since_best: int = 0
    stream: dict[str, Any] | None = None  # where streamed data stands
    is_finished: bool = False  # only the export is left, and after it this checkpoint goes

    def write(self, checkpoint: Path) -> None:
        write_json(
            checkpoint / RESUME_FOLDER / STATE_FILE, {"format_version": STATE_FORMAT, **dataclasses.asdict(self)}
        )

    @classmethod
    def read(cls, checkpoint: Path) -> "TrainerState":
        file = checkpoint / RESUME_FOLDER / STATE_FILE
        if not file.is_file():
            raise UserError(
                f"{checkpoint} is not a checkpoint: it has no {RESUME_FOLDER}/{STATE_FILE}. Name a step_N folder, "
                "or start a new run from its weights with model=."
            )
        state = read_json(file)
        require_format(state, STATE_FORMAT, checkpoint)
        return cls(**{each.name: state[each.name] for each in dataclasses.fields(cls) if each.name in state})

    @classmethod
    def of_finished_run(cls, folder: Path) -> "TrainerState":
        """Rebuilds the state of a run that kept no checkpoint, from its records."""
        lines = read_text(folder / "metrics.jsonl").splitlines()
        step = json.loads(lines[-1])["step"] if lines else 0
        return cls(step=step, settings=read_record(folder / "resolved.yaml"), is_finished=True)


def checkpoints(folder: Path) -> dict[int, Path]:
    """The `step_N` folders by step, oldest first. Each got its name only once it was written."""
    found = {int(match[1]): path for path in folder.glob("step_*") if (match := re.fullmatch(r"step_(\d+)", path.name))}
    return dict(sorted(found.items()))


def choose_output_dir(config: Config) -> Path:
    if config.output_dir:
        return Path(config.output_dir).expanduser().resolve()
    model = config.model if isinstance(config.model, str) else config.model.path.rpartition(".")[2]
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(model).name)}"
    return next(path for n in count(1) if not (path := Path("runs", name + f"-{n}" * (n > 1)).resolve()).exists())


def make_new_output_dir(config: Config) -> Path:
    """Makes the folder of a run without `output_dir`. Runs that start in the same second get one each."""
    while True:
        try:
            (folder := choose_output_dir(config)).mkdir(parents=True)
        except FileExistsError as error:
            if error.filename != str(folder):
                raise UserError(f"Cannot make {folder}, since {error.filename} is a file. Set output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot make {folder}: {error.strerror}. Set output_dir.") from None
        else:
            return folder


def write_configs(folder: Path, config: Config) -> None:
    resolved = hidden(escaped(unstructure(config)))
    write_text(folder / "resolved.yaml", to_yaml(resolved))
    write_text(folder / "config.yaml", to_yaml(hidden(config.asked) if config.asked else resolved))


def holds_a_run(folder: Path) -> bool:
    metrics = folder / "metrics.jsonl"
    results = (path for name in ("step_*", "epoch_*", "final", "adapter") for path in folder.glob(name))
    return any(results) or (metrics.is_file() and metrics.stat().st_size > 0)


def refuse_overlap(folder: Path, source: Path) -> None:
    """Refuses an output folder that would overwrite `source`, a model or an adapter that the run reads."""
    source = source.resolve()
    if folder.is_relative_to(source):
        raise UserError(f"output_dir {folder} is in the folder of the model, {source}. Choose one outside it.")
    if source.parent == folder and re.fullmatch(r"final|adapter|(step|epoch)_\d+", source.name):
        raise UserError(f"This run would overwrite {source}, which it starts from. Choose another output_dir.")


def lock(folder: Path) -> FileLock:
    """Locks the folder against other runs, until it is released or this process ends."""
    held = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another run is writing to {folder}. Stop it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}.") from None
    return held
