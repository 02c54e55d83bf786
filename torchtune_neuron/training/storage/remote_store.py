"""Reads and writes files under an fsspec URL. A write is atomic, and a denied delete is an error."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.files import atomic_file
from torchtune_neuron.utils.redaction import HIDDEN

_SECRET_VARIABLE = re.compile(r"KEY|SECRET|TOKEN|PASSWORD")


class RemoteStore:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self._files, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            remedy = "Run: pip install s3fs" if url.startswith("s3") else error
            raise UserError(f"remote_dir {url} needs a package or has an unknown scheme. {remedy}") from None
        self._root = root.rstrip("/")
        self.local_folder = Path(root).resolve() if "file" in self._files.protocol else None

    def is_at(self, url: str) -> bool:
        """Returns whether `url` refers to this store's location."""
        if self.local_folder:
            return Path(url.removeprefix("file://")).expanduser().resolve() == self.local_folder
        return url.rstrip("/") == self.url.rstrip("/")

    def names(self) -> list[str]:
        """Returns the names of the top-level files and folders."""
        try:
            paths = self._files.ls(self._root, detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self._root]

    def any_file(self) -> str | None:
        """Returns the name of any one file, or None. A temporary file left by a killed process does not count."""
        if self._files.isfile(self._root) and (self.local_folder or self._files.size(self._root)):
            return self._root
        names = (name for _, _, files in self._files.walk(self._root) for name in files)
        return next((name for name in names if name and not re.fullmatch(r"\..*\.partial", name)), None)

    def sizes(self, folder: str) -> dict[str, int]:
        prefix = self._path(f"{folder}/")
        found = self._files.find(prefix, detail=True)
        return {path.removeprefix(prefix): entry["size"] for path, entry in found.items() if path.startswith(prefix)}

    def has(self, name: str) -> bool:
        return self._files.isfile(self._path(name))

    def read(self, name: str) -> bytes:
        """Returns a file's content, or empty bytes if it does not exist."""
        return self._files.cat_file(self._path(name)) if self.has(name) else b""

    def download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(file) as partial:
            self._files.get_file(self._path(name), str(partial))

    def write(self, name: str, content: bytes) -> None:
        with self._atomic_path(name) as path:
            self._files.pipe_file(path, content)

    def upload(self, file: Path, name: str) -> None:
        """Uploads a file, not atomically. That is safe because its folder has no manifest yet."""
        self._make_parents(path := self._path(name))
        self._files.put_file(str(file), path)

    def delete(self, name: str) -> None:
        if self.has(name):
            with suppress(FileNotFoundError):
                self._files.rm_file(self._path(name))  # `rm` ignores deletes that S3 denies
            if self.has(name):
                raise PermissionError(f"{name} is still there after it was deleted")

    def delete_empty_folders(self, folder: str) -> None:
        if not self._files.async_impl:
            for path in sorted((entry[0] for entry in self._files.walk(self._path(folder))), reverse=True):
                with suppress(OSError):
                    self._files.rmdir(path)

    @contextmanager
    def failing(self, verb: str, failure: type[TuneError], remedy: str = "") -> Iterator[None]:
        """Turns any exception from the store's client into one message, with secrets hidden."""
        try:
            yield
        except TuneError:
            raise
        except Exception as error:  # each client has its own exception types
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            for name, value in os.environ.items():
                cause = cause.replace(value, HIDDEN) if _SECRET_VARIABLE.search(name) and len(value) > 7 else cause
            raise failure(f"Cannot {verb} remote_dir {self.url} ({cause}). {remedy}".strip()) from None

    @contextmanager
    def _atomic_path(self, name: str) -> Iterator[str]:
        self._make_parents(path := self._path(name))
        if self.local_folder:
            with atomic_file(Path(path)) as partial:
                yield str(partial)
        elif self._files.async_impl:  # an object store shows an object only once it is complete
            yield path
        else:
            folder, _, last = path.rpartition("/")
            yield (hidden := f"{folder}/.{last}.partial")
            self._files.mv(hidden, path)

    def _make_parents(self, path: str) -> None:
        if not self._files.async_impl:  # an object store has no folders, and would try to create a bucket
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"
