"""The output folder: who may write to it, and what it already holds."""

import os
import re
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from torchtune_neuron.config import Config
from torchtune_neuron.config.typed import unstructure
from torchtune_neuron.config.yaml_files import escaped, read_record, to_yaml
from torchtune_neuron.training.storage.result import RESULT_FILE
from torchtune_neuron.training.storage.state import RESUME_FOLDER, STATE_FILE, are_settings
from torchtune_neuron.training.storage.state import TrainerState as TrainerState
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_text, write_text
from torchtune_neuron.utils.redaction import hidden

FOLDER_NAME = re.compile(r"(step|epoch)_\d+|final|adapter")
# The files that a run writes. The first marks a folder as a run's.
RECORDS = (
    "resolved.yaml", "config.yaml", "metrics.jsonl", "val_answers.jsonl", "rollouts.jsonl", "reference.safetensors",
    "curves.png", RESULT_FILE, ".wandb_run", ".mlflow_run",
)  # fmt: skip
SCORES_FILE = "scores.json"  # of `final/`, from `tune eval`
_LOCK_SECONDS = 2  # for a process that is still dying


def checkpoints(folder: Path) -> dict[int, Path]:
    """The `step_N` folders that a run wrote, by step, oldest first. Each got its name only once it was written."""
    named = ((re.fullmatch(r"step_(\d+)", path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match and _is_ours(path)))


def refuse_foreign_files(folder: Path) -> None:
    """Refuses a folder in which something that no run wrote has a name that a run would write to."""
    if folder.is_file():
        raise UserError(f"output_dir {folder} is a file. Choose a folder.")
    newest = max(checkpoints(folder), default=-1)
    passed = {path for path in folder.glob("step_*") if path.name[5:].isdecimal() and int(path.name[5:]) <= newest}
    named = [path for path in sorted(folder.glob("*")) if FOLDER_NAME.fullmatch(path.name) and path not in passed]
    foreign = [path for path in named if path.is_symlink() or not _is_ours(path)]
    records = [folder / name for name in (*RECORDS, SCORES_FILE) if os.path.lexists(folder / name)]
    is_a_runs = newest >= 0 or len(foreign) < len(named) or _has_settings(folder)
    foreign += [path for path in records if not is_a_runs or path.is_dir()]
    if foreign:
        raise UserError(
            f"output_dir {folder} holds a {foreign[0].name} that no run wrote. Move it away, or choose another folder."
        )


def remove_partial_records(folder: Path) -> None:
    """Removes the hidden files of a process that was killed while it wrote a record."""
    for name in RECORDS:
        for file in folder.glob(f".{name}.{'[0-9a-f]' * 8}.partial"):
            file.unlink(missing_ok=True)


def choose_output_dir(config: Config) -> Path:
    if config.output_dir:
        return Path(config.output_dir).expanduser().resolve()
    model = config.model if isinstance(config.model, str) else config.model.path.rpartition(".")[2]
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(model).name)}"
    paths = (Path("runs", f"{name}-{number}" if number > 1 else name).resolve() for number in count(1))
    return next(path for path in paths if not path.exists())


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
    results = (path for path in folder.glob("*") if FOLDER_NAME.fullmatch(path.name))
    return any(results) or (metrics.is_file() and metrics.stat().st_size > 0)


def refuse_overlap(folder: Path, source: Path) -> None:
    """Refuses an output folder that would overwrite `source`, a model or an adapter that the run reads."""
    source = source.resolve()
    if folder.is_relative_to(source):
        raise UserError(f"output_dir {folder} is in the folder of the model, {source}. Choose one outside it.")
    if source.parent == folder and FOLDER_NAME.fullmatch(source.name):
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


def _is_ours(folder: Path) -> bool:
    """Whether a run wrote this folder. Any one sign will do, since it may be damaged, or its card rewritten."""
    signs = (f"{RESUME_FOLDER}/{STATE_FILE}", "prompting.json", "adapter_base.json")
    if any((folder / name).exists() for name in signs):
        return True
    with suppress(UserError):
        return "by torchtune-neuron" in read_text(folder / "README.md")
    return False


def _has_settings(folder: Path) -> bool:
    with suppress(UserError):
        return (folder / "resolved.yaml").is_file() and are_settings(read_record(folder / "resolved.yaml"))
    return False
