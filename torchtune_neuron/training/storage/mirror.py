"""`remote_dir`: a copy of a run's checkpoints and results at any fsspec URL.

A marker file records which run owns the location, and is written before anything else. Object stores cannot rename, so
a folder counts as complete only once it has a manifest. The manifest is written last, and deleted first.
"""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from torchtune_neuron.checkpoint.folders import atomic_folder, is_own_file
from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, STATE_FILE, RunFolder
from torchtune_neuron.training.storage.checkpoints import newest_intact
from torchtune_neuron.training.storage.output import refuse_foreign_files
from torchtune_neuron.training.storage.remote_store import RemoteStore
from torchtune_neuron.training.storage.result import Result
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.files import require_format
from torchtune_neuron.utils.host_group import HostGroup

_MARKER, _MANIFEST, _FORMAT = ".torchtune-neuron.json", "manifest.json", 1
_PROBE = ".delete-probe"


class Mirror:
    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._folder, self._store = url, folder, RemoteStore(url)
        self._run = RunFolder(folder)  # the remote copy uses the same file names
        self._run_id: str | None = None  # set by `claim`
        if (root := self._store.local_folder) and (root.is_relative_to(folder) or folder.is_relative_to(root)):
            raise UserError(f"remote_dir {url} and output_dir overlap. Choose folders that are not inside each other.")

    def refuse_another_run(self) -> None:
        with self._reading():
            self._owner()
            if self._manifests():
                raise UserError(
                    f"remote_dir {self._url} contains another run. "
                    "Choose a new one, or set resume_from_checkpoint=true."
                )

    def require_same_run(self) -> None:
        """Refuses to resume the local run if that would overwrite the remote copy of a different run."""
        with self._reading():
            theirs, local, result = self._owner(), newest_intact(self._run), Result.of(self._run)
            if not (local or result) or not (remote := self._complete_folders()):
                return
            state = TrainerState.read(local) if local else TrainerState(is_finished=True)
            ours = state.run_id or (result.run_id if result else "")
            if not theirs and (steps := _steps(remote)):
                theirs = self._json(f"{self._name_of(steps[-1])}/{RESUME_FOLDER}/{STATE_FILE}").get("run_id")
            if ours and theirs:
                is_foreign = ours != theirs
            else:  # with no ids to compare: a run uploads its checkpoints before its results
                has_results = any(folder.name in remote for folder in self._run.result_folders)
                is_foreign = has_results and not _steps(remote) and not state.is_finished
        if is_foreign:
            raise UserError(f"remote_dir {self._url} contains a different run from {self._folder}. Choose a new one.")

    def claim(self, run_id: str, *, must_delete: bool = False) -> None:
        """Marks the location as this run's. With `must_delete`, refuses a store that does not allow deletes."""
        with self._store.failing("write to", UserError):
            self._owner()
            self._write_json(_MARKER, {"run_id": run_id})
            self._run_id = run_id
        if must_delete:
            remedy = "Allow deletes there, or set keep_last_n=null to keep every checkpoint."
            with self._store.failing("delete from", UserError, remedy):
                self._store.write(_PROBE, b"1")
                self._store.delete(_PROBE)

    def claim_for_sweep(self) -> None:
        """Marks the location as a sweep's. Each run of the sweep gets a folder in it."""
        with self._store.failing("write to", UserError):
            if self._json(_MARKER).get("is_sweep"):
                return
            for name in self._store.names():
                inner = Mirror(f"{self._url.rstrip('/')}/{name}", self._folder / name)
                if not name.endswith(".partial") and inner._store.any_file() and not inner._is_a_copy():
                    raise self._not_ours(name)
            self._write_json(_MARKER, {"is_sweep": True})

    def restore(self, *, results_suffice: bool = False) -> None:
        """Downloads the newest intact checkpoint and the best one, or a finished run's results, unless they are here.

        With `results_suffice`, downloads the results and no checkpoint.
        """
        refuse_foreign_files(self._folder)
        self.require_same_run()
        with self._reading():
            remote, local = self._complete_folders(), newest_intact(self._run)
            newer = [step for step in _steps(remote) if not local or step > _steps([local.name])[0]]
            results = [
                folder.name for folder in self._run.result_folders if folder.name in remote and not folder.is_dir()
            ]
            takes_results = results and (results_suffice or not (local or newer))
            if (newer or takes_results) and not self._run.final.is_dir():
                for file in self._run.records:  # first, because a retry skips folders that are already here
                    if self._store.has(file.name):
                        self._store.download(file.name, file)
                if takes_results:
                    for name in results:
                        self._fetch(name, remote[name])
                if results_suffice:
                    return
                for step in reversed(newer):
                    self._fetch(name := self._name_of(step), remote[name])
                    if newest_intact(self._run) == self._folder / name:
                        break
            newest = newest_intact(self._run)
            if newest and (best_step := TrainerState.read(newest).best_step) is not None:
                best = self._run.checkpoint(best_step)
                if best.name in remote and not best.is_dir():
                    self._fetch(best.name, remote[best.name])

    def has_folder(self, name: str) -> bool:
        with self._reading():
            return name in self._complete_folders()

    def fetch(self, name: str) -> None:
        with self._reading():
            self._fetch(name, self._complete_folders()[name])

    def send(self, *folders: Path, failure: type[TuneError] = TuneError) -> None:
        """Uploads the run's logs and configs, and these folders."""
        with self._writing(failure):
            self._require_claim()
            for file in filter(Path.is_file, self._run.records):
                self._store.write(file.name, file.read_bytes())  # read in one go, since a log may be growing
            for folder in folders:
                self._send_folder(folder)

    def prune(self, newest: int, keep_last_n: int | None, best: int | None) -> None:
        """Deletes the remote checkpoints that `keep_last_n` does not keep, even those that this machine never had."""
        if not keep_last_n:
            return
        with self._writing(TuneError, "delete from"):
            steps = [step for step in _steps(self._names()) if step <= newest]
            complete = [step for step in steps if self._store.has(f"{self._name_of(step)}/{_MANIFEST}")]
            for step in set(steps) - {*complete[-keep_last_n:], best}:
                self._remove(self._name_of(step))

    def _owner(self) -> str | None:
        """Returns the id of the run that claimed the location. Refuses a location whose files are not a run's copy."""
        marker = self._json(_MARKER)
        require_format(marker, _FORMAT, Path(_MARKER))
        if marker.get("is_sweep"):
            raise UserError(f"remote_dir {self._url} contains a sweep. Choose a new one.")
        if not self._is_a_copy() and (name := self._store.any_file()):
            raise self._not_ours(name)
        return run_id if isinstance(run_id := marker.get("run_id"), str) else None

    def _is_a_copy(self) -> bool:
        """A copy that predates marker files is recognized by a manifest, or by a config that names this location."""
        if self._store.local_folder and not self._store.local_folder.is_dir():
            return False
        if self._store.has(_MARKER) or any(map(_listed_files, self._manifests().values())):
            return True
        with suppress(yaml.YAMLError, RecursionError, ValueError):
            settings = yaml.safe_load(self._store.read(self._run.settings_file.name))
            named = settings.get("remote_dir") if isinstance(settings, dict) else None
            return isinstance(named, str) and self._store.is_at(named) and not self._store.has(self._run.lock_file.name)
        return False

    def _not_ours(self, name: str) -> UserError:
        return UserError(
            f"remote_dir {self._url} contains files that were not copied there for this run, such as {name}. "
            "Choose a new or an empty folder."
        )

    def _require_claim(self) -> None:
        assert self._run_id is not None
        if self._json(_MARKER).get("run_id", self._run_id) != self._run_id:
            raise TuneError(
                f"Another run has taken over remote_dir {self._url}. The checkpoints in output_dir are intact: "
                "resume with resume_from_checkpoint=true and a new remote_dir."
            )

    def _send_folder(self, folder: Path) -> None:
        files = (file for file in folder.rglob("*") if file.is_file())
        sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
        self._remove(folder.name, but=sizes)
        for name in sizes:
            self._store.upload(folder / name, f"{folder.name}/{name}")
        self._write_json(f"{folder.name}/{_MANIFEST}", {"files": sizes})
        log.info(f"Copied {folder.name} to {self._url}")

    def _fetch(self, name: str, sizes: dict[str, int]) -> None:
        if (self._folder / name).exists() and self._folder / name not in self._run.checkpoints().values():
            raise UserError(f"{self._folder / name} is in the way of the copy in {self._url}. Move it away.")
        with atomic_folder(self._folder / name, HostGroup()) as partial, self._reading():
            for file in sizes:
                self._store.download(f"{name}/{file}", partial / file)
        log.info(f"Fetched {name} from {self._url}")

    def _remove(self, name: str, but: Iterable[str] = ()) -> None:
        """Deletes the files in a folder's manifest or, if its upload was interrupted, those with a run's file names."""
        present = self._store.sizes(name)
        listed = _listed_files(self._json(f"{name}/{_MANIFEST}"))
        self._store.delete(f"{name}/{_MANIFEST}")
        for file in (present.keys() & listed if listed else set(filter(is_own_file, present))).difference(but):
            self._store.delete(f"{name}/{file}")
        self._store.delete_empty_folders(name)

    def _complete_folders(self) -> dict[str, dict[str, int]]:
        """Returns the file sizes of each remote folder that has every file in its manifest."""
        complete = {}
        for name, manifest in self._manifests().items():
            if type(manifest.get("format_version")) is int:
                require_format(manifest, _FORMAT, Path(name, _MANIFEST))
            listed = _listed_files(manifest)
            is_inside = all(not PurePosixPath(file).is_absolute() and ".." not in file.split("/") for file in listed)
            if listed and is_inside and listed.items() <= self._store.sizes(name).items():
                complete[name] = listed
            else:
                log.warning(f"{name} in {self._url} is damaged, so it is skipped.")
        return complete

    def _manifests(self) -> dict[str, dict[str, Any]]:
        paths = {name: f"{name}/{_MANIFEST}" for name in self._names()}
        return {name: self._json(path) for name, path in paths.items() if self._store.has(path)}

    def _names(self) -> list[str]:
        return [name for name in self._store.names() if RunFolder.is_model_name(name)]

    def _name_of(self, step: int) -> str:
        return self._run.checkpoint(step).name

    def _json(self, name: str) -> dict[str, Any]:
        """Reads a remote JSON object. Returns an empty dict if the file is missing or damaged."""
        content = self._store.read(name)
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(content), dict):
                return value
        return {}

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        self._store.write(name, json.dumps({"format_version": _FORMAT, **content}).encode())

    def _reading(self) -> AbstractContextManager[None]:
        return self._store.failing("read", UserError)

    def _writing(self, failure: type[TuneError], verb: str = "write to") -> AbstractContextManager[None]:
        note = "The checkpoints in output_dir are intact, and so are those uploaded earlier."
        return self._store.failing(verb, failure, note if failure is TuneError else "")


def _listed_files(manifest: dict[str, Any]) -> dict[str, int]:
    """Returns the size of each file in a manifest, or an empty dict if the manifest is damaged."""
    files = manifest.get("files")
    return files if isinstance(files, dict) and all(type(size) is int for size in files.values()) else {}


def _steps(names: Iterable[str]) -> list[int]:
    return sorted(step for step in map(RunFolder.step_of, names) if step is not None)
