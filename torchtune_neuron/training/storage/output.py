"""Chooses and locks a run's output folder, and refuses one whose contents the run would overwrite."""

import os
import re
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config import Config
from torchtune_neuron.config.typed import unstructure
from torchtune_neuron.config.yaml_files import escaped, to_yaml
from torchtune_neuron.training.storage.state import are_settings
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import write_text
from torchtune_neuron.utils.redaction import hidden

_LOCK_SECONDS = 2  # how long to wait for a previous process that is still exiting


def refuse_foreign_files(folder: Path) -> None:
    """Refuses a folder that has a file which no run wrote, under a name that a run would write to."""
    if folder.is_file():
        raise UserError(f"output_dir {folder} is a file. Choose a folder.")
    run = RunFolder(folder)
    newest = max(run.checkpoints(), default=-1)
    # A run never rewrites a step that it has passed, so older step_N folders cannot clash.
    named = [path for path in run.model_folders() if (step := run.step_of(path.name)) is None or step > newest]
    foreign = [path for path in named if path.is_symlink() or not run.is_ours(path)]
    records = [file for file in (*run.records, run.scores_file) if os.path.lexists(file)]
    belongs_to_a_run = newest >= 0 or len(foreign) < len(named) or _has_valid_settings(run)
    foreign += [path for path in records if not belongs_to_a_run or path.is_dir()]
    if foreign:
        raise UserError(
            f"output_dir {folder} has a {foreign[0].name} that no run wrote. Move it away, or choose another folder."
        )


def remove_partial_records(folder: Path) -> None:
    """Removes the temporary files left by a process that was killed while it wrote a log or a config."""
    for record in RunFolder(folder).records:
        for file in folder.glob(f".{record.name}.{'[0-9a-f]' * 8}.partial"):
            file.unlink(missing_ok=True)


def choose_output_dir(config: Config) -> Path:
    if config.output_dir:
        return Path(config.output_dir).expanduser().resolve()
    model = config.model if isinstance(config.model, str) else config.model.path.rpartition(".")[2]
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{re.sub(r'[^A-Za-z0-9_.-]', '_', Path(model).name)}"
    paths = (Path("runs", f"{name}-{number}" if number > 1 else name).resolve() for number in count(1))
    return next(path for path in paths if not path.exists())


def make_new_output_dir(config: Config) -> Path:
    """Creates the folder for a run without `output_dir`. Runs that start in the same second get separate folders."""
    while True:
        try:
            (folder := choose_output_dir(config)).mkdir(parents=True)
        except FileExistsError as error:
            if error.filename != str(folder):
                raise UserError(f"Cannot create {folder}, since {error.filename} is a file. Set output_dir.") from None
        except OSError as error:
            raise UserError(f"Cannot create {folder}: {error.strerror}. Set output_dir.") from None
        else:
            return folder


def write_configs(folder: Path, config: Config) -> None:
    run, resolved = RunFolder(folder), hidden(escaped(unstructure(config)))
    write_text(run.settings_file, to_yaml(resolved))
    write_text(run.config_file, to_yaml(hidden(config.asked) if config.asked else resolved))


def refuse_overlap(folder: Path, source: Path) -> None:
    """Refuses an output folder that would overwrite `source`, a model or an adapter that the run reads."""
    source = source.resolve()
    if folder.is_relative_to(source):
        raise UserError(f"output_dir {folder} is in the folder of the model, {source}. Choose one outside it.")
    if source.parent == folder and RunFolder.is_model_name(source.name):
        raise UserError(f"This run would overwrite {source}, which it starts from. Choose another output_dir.")


def lock(folder: Path) -> FileLock:
    """Locks the folder against other runs, until the lock is released or this process ends."""
    file_lock = FileLock(RunFolder(folder).lock_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file_lock.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another run is writing to {folder}. Stop it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}.") from None
    return file_lock


def _has_valid_settings(run: RunFolder) -> bool:
    with suppress(UserError):
        return are_settings(run.settings())
    return False
