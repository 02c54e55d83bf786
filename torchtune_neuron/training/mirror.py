"""`remote_dir`: a copy of a run's checkpoints and results at any fsspec URL.

A store has no rename, so a folder counts only once its manifest is there. That is written last, and removed first.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import fsspec

from torchtune_neuron.console import log
from torchtune_neuron.errors import TuneError, UserError
from torchtune_neuron.files import require_format
from torchtune_neuron.redaction import HIDDEN
from torchtune_neuron.training.checkpoints import damage
from torchtune_neuron.training.output import RESUME_FOLDER, STATE_FILE, TrainerState, checkpoints

_MANIFEST, _FORMAT = "manifest.json", 1
_FOLDER = re.compile(r"(step|epoch)_\d+|final|adapter")
_RECORDS = (
    "resolved.yaml", "config.yaml", "metrics.jsonl", "val_answers.jsonl", "rollouts.jsonl", "reference.safetensors",
    "curves.png", ".wandb_run", ".mlflow_run",
)  # fmt: skip
_SECRET_VARIABLE = re.compile(r"KEY|SECRET|TOKEN|PASSWORD")


class Mirror:
    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder = url, folder
        try:
            self._store, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            remedy = "Run: pip install s3fs" if url.startswith("s3") else error
            raise UserError(f"remote_dir {url} needs a package or has an unknown scheme. {remedy}") from None
        self._root = root.rstrip("/")
        if "file" in self._store.protocol and (
            Path(root).resolve().is_relative_to(folder) or folder.is_relative_to(root)
        ):
            raise UserError(f"remote_dir {url} and output_dir must lie apart.")

    def refuse_another_run(self) -> None:
        with self._failing("read", UserError):
            if self._whole_folders():
                raise UserError(
                    f"remote_dir {self._url} holds another run. Choose a new one, or set resume_from_checkpoint=true."
                )

    def require_same_run(self) -> None:
        """Refuses to go on from a checkpoint on this machine, if that would overwrite the copy of another run."""
        if not (local := self._newest_here()):
            return
        with self._failing("read", UserError):
            remote, state = self._whole_folders(), TrainerState.read(local)
            if steps := _steps(remote):
                theirs = json.loads(self._store.cat_file(f"{self._root}/step_{steps[-1]}/{RESUME_FOLDER}/{STATE_FILE}"))
                is_foreign = state.run_id not in ("", theirs.get("run_id"))
            else:  # a run copies its checkpoints before its results
                is_foreign = bool(remote.keys() & {"final", "adapter"}) and not state.is_finished
        if is_foreign:
            raise UserError(f"remote_dir {self._url} holds another run than {self._folder} does. Choose a new one.")

    def restore(self) -> None:
        """Fetches what this machine lacks of the newest whole checkpoint and the best, or a finished run's results."""
        self.require_same_run()
        with self._failing("read", UserError):
            remote, local = self._whole_folders(), self._newest_here()
            steps = _steps(remote)
            wanted = [f"step_{steps[-1]}"] if steps else [name for name in ("adapter", "final") if name in remote]
            is_behind = not local or _steps([local.name])[0] < max(steps, default=0)
            if wanted and is_behind and not (self._folder / "final").is_dir():
                self._folder.mkdir(parents=True, exist_ok=True)
                for name in _RECORDS:  # first, since a checkpoint that is here is not looked at again
                    if self._store.exists(source := f"{self._root}/{name}"):
                        self._store.get_file(source, str(self._folder / name))
                for name in wanted:
                    self._fetch(name, remote[name])
            best = f"step_{TrainerState.read(newest).best_step}" if (newest := self._newest_here()) else ""
            if best in remote and not (self._folder / best).is_dir():
                self._fetch(best, remote[best])

    def holds(self, name: str) -> bool:
        with self._failing("read", UserError):
            return name in self._whole_folders()

    def fetch(self, name: str) -> None:
        with self._failing("read", UserError):
            self._fetch(name, self._whole_folders()[name])

    def send(self, *folders: Path, failure: type[TuneError] = TuneError) -> None:
        """Copies the run's records and these folders."""
        with self._failing("write to", failure):
            self._make_parents(f"{self._root}/{_MANIFEST}")
            for file in filter(Path.is_file, (self._folder / name for name in _RECORDS)):
                self._store.pipe_file(f"{self._root}/{file.name}", file.read_bytes())  # which may be growing
            for folder in folders:
                self._send_folder(folder)

    def prune(self, newest: int, keep_last_n: int | None, best: int | None) -> None:
        """Removes what `keep_last_n` does not keep before a step. This machine may never have had those checkpoints."""
        with self._failing("write to", TuneError):
            steps = [step for step in _steps(self._names()) if step <= newest]
            whole = [step for step in steps if self._store.exists(f"{self._root}/step_{step}/{_MANIFEST}")]
            for step in set(steps) - {*whole[-(keep_last_n or 0) :], best}:
                self._remove(f"step_{step}")

    def _newest_here(self) -> Path | None:
        return next((each for each in reversed(checkpoints(self._folder).values()) if not damage(each)), None)

    def _send_folder(self, folder: Path) -> None:
        self._remove(folder.name)
        sizes = {
            file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()
        }
        for name in sizes:
            self._make_parents(target := f"{self._root}/{folder.name}/{name}")
            self._store.put_file(str(folder / name), target)
        manifest = {"format_version": _FORMAT, "files": sizes}
        self._store.pipe_file(f"{self._root}/{folder.name}/{_MANIFEST}", json.dumps(manifest).encode())
        log.info(f"Copied {folder.name} to {self._url}")

    def _fetch(self, name: str, sizes: dict[str, int]) -> None:
        partial = self._folder / f".{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        for file in sizes:
            (partial / file).parent.mkdir(parents=True, exist_ok=True)
            self._store.get_file(f"{self._root}/{name}/{file}", str(partial / file))
        shutil.rmtree(self._folder / name, ignore_errors=True)  # a damaged one
        partial.rename(self._folder / name)
        log.info(f"Fetched {name} from {self._url}")

    def _whole_folders(self) -> dict[str, dict[str, int]]:
        """The size of each file, in each folder that has all that its manifest lists."""
        whole = {}
        for name in self._names():
            prefix = f"{self._root}/{name}/"
            sizes = {path.removeprefix(prefix): x["size"] for path, x in self._store.find(prefix, detail=True).items()}
            try:
                manifest = json.loads(self._store.cat_file(prefix + _MANIFEST)) if _MANIFEST in sizes else None
            except ValueError:  # cut short, in a store that shows a file before it is whole
                continue
            if manifest:
                require_format(manifest, _FORMAT, Path(name, _MANIFEST))
                is_inside = all(
                    not PurePosixPath(x).is_absolute() and ".." not in x.split("/") for x in manifest["files"]
                )
                if is_inside and manifest["files"].items() <= sizes.items():
                    whole[name] = manifest["files"]
                else:
                    log.warning(f"{name} in {self._url} is damaged, and is passed over.")
        return whole

    def _names(self) -> list[str]:
        self._store.invalidate_cache()
        try:
            paths = self._store.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        return [name for path in paths if _FOLDER.fullmatch(name := path.rstrip("/").rpartition("/")[2])]

    def _remove(self, name: str) -> None:
        self._store.invalidate_cache()
        for path in (f"{self._root}/{name}/{_MANIFEST}", f"{self._root}/{name}"):
            if self._store.exists(path):
                with suppress(FileNotFoundError):
                    self._store.rm(path, recursive=True)

    def _make_parents(self, path: str) -> None:
        if not self._store.async_impl:  # an object store has no folders, and would take this for a new bucket
            self._store.makedirs(path.rpartition("/")[0], exist_ok=True)

    @contextmanager
    def _failing(self, verb: str, failure: type[TuneError]) -> Iterator[None]:
        try:
            yield
        except TuneError:
            raise
        except Exception as error:  # each store's client has its own
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            for name, value in os.environ.items():
                cause = cause.replace(value, HIDDEN) if _SECRET_VARIABLE.search(name) and len(value) > 7 else cause
            whole = " The checkpoints in output_dir are whole, and so are those copied before." * (failure is TuneError)
            raise failure(f"Cannot {verb} remote_dir {self._url} ({cause}).{whole}") from None


def _steps(names: Iterable[str]) -> list[int]:
    return sorted(int(name.removeprefix("step_")) for name in names if name.startswith("step_"))
