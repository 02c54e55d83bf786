"""`remote_dir`: a copy of a run's checkpoints and results at any fsspec URL.

A store has no rename, so a folder counts only once its manifest is there. That is written last, and removed first.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import fsspec

from torchtune_neuron.console import log
from torchtune_neuron.errors import TuneError, UserError
from torchtune_neuron.files import require_format
from torchtune_neuron.redaction import HIDDEN
from torchtune_neuron.training.checkpoints import damage
from torchtune_neuron.training.output import TrainerState, checkpoints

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

    def restore(self) -> None:
        """Fetches the newest whole checkpoint, unless this machine has it, or else a finished run's results."""
        with self._failing("read", UserError):
            remote = self._whole_folders()
            steps = sorted(int(name[5:]) for name in remote if name.startswith("step_"))
            local = max((step for step, each in checkpoints(self._folder).items() if not damage(each)), default=-1)
            wanted = [f"step_{steps[-1]}"] if steps else [name for name in ("adapter", "final") if name in remote]
            if not wanted or local >= max(steps, default=0) or (self._folder / "final").is_dir():
                return
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in _RECORDS:  # first, since a checkpoint that is here is not looked at again
                if self._store.exists(source := f"{self._root}/{name}"):
                    self._store.get_file(source, str(self._folder / name))
            for name in wanted:
                self._fetch(name, remote[name])
            best = f"step_{TrainerState.read(self._folder / wanted[0]).best_step}" if steps else ""
            if best in remote and not (self._folder / best).is_dir():
                self._fetch(best, remote[best])

    def holds(self, name: str) -> bool:
        with self._failing("read", UserError):
            return name in self._whole_folders()

    def fetch(self, name: str) -> None:
        with self._failing("read", UserError):
            self._fetch(name, self._whole_folders()[name])

    def send(self, *folders: Path, failure: type[TuneError] = TuneError) -> None:
        """Copies the run's records and these folders, and then removes the checkpoints that are no longer kept here."""
        with self._failing("write to", failure):
            self._make_parents(f"{self._root}/{_MANIFEST}")
            for file in filter(Path.is_file, (self._folder / name for name in _RECORDS)):
                self._store.pipe_file(f"{self._root}/{file.name}", file.read_bytes())  # which may be growing
            for folder in folders:
                self._send_folder(folder)
            for name in self._names() if any(each.name.startswith("step_") for each in folders) else ():
                if name.startswith("step_") and not (self._folder / name).is_dir():
                    self._remove(name)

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
