"""The output folder: who may write to it, and what it already holds."""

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

_LOCK_SECONDS = 2  # for a process that is still dying


def refuse_foreign_files(folder: Path) -> None:
    """Refuses a folder in which something that no run wrote has a name that a run would write to."""
    if folder.is_file():
        raise UserError(f"output_dir {folder} is a file. Choose a folder.")
    run = RunFolder(folder)
    newest = max(run.checkpoints(), default=-1)
    # A run never goes back to a step that it has passed.
    named = [path for path in run.model_folders() if (step := run.step_of(path.name)) is None or step > newest]
    foreign = [path for path in named if path.is_symlink() or not run.is_ours(path)]
    records = [file for file in (*run.records, run.scores_file) if os.path.lexists(file)]
    is_a_runs = newest >= 0 or len(foreign) < len(named) or _has_valid_settings(run)
    foreign += [path for path in records if not is_a_runs or path.is_dir()]
    if foreign:
        raise UserError(
            f"output_dir {folder} holds a {foreign[0].name} that no run wrote. Move it away, or choose another folder."
        )


def remove_partial_records(folder: Path) -> None:
    """Removes the hidden files of a process that was killed while it wrote a record."""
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
    """Locks the folder against other runs, until it is released or this process ends."""
    held = FileLock(RunFolder(folder).lock_file)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise UserError(f"Another run is writing to {folder}. Stop it, or choose another output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to output_dir {folder}: {error.strerror}.") from None
    return held


def _has_valid_settings(run: RunFolder) -> bool:
    with suppress(UserError):
        return are_settings(run.settings())
    return False
