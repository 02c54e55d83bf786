"""The cache folder, and helpers that read small files and write them atomically."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torchtune_neuron"
    return Path(os.environ.get("TORCHTUNE_NEURON_CACHE") or default)


def make_private(folder: Path) -> None:
    """Creates a cache folder that only its owner can enter, since its contents may come from private files."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


def own_files(folder: Path, pattern: str, *, namesakes: bool = False) -> list[Path]:
    """Returns the matching files that are safe to copy. A link out of the folder could expose any local file.

    With `namesakes`, a link to a file of the same name is allowed, as in a folder of links to another model's files.
    """
    files = []
    for file in filter(Path.is_file, sorted(folder.glob(pattern))):
        target = file.resolve()
        # Every file in the Hub's cache is a link into a blobs/ folder.
        caches = (parent.parent for parent in target.parents if parent.name == "blobs")
        is_cached = any((cache / "snapshots").is_dir() or (cache / "CACHEDIR.TAG").is_file() for cache in caches)
        if target.is_relative_to(folder.resolve()) or is_cached or (namesakes and target.name == file.name):
            files.append(file)
        else:
            log.warning(f"{file} is a link to a file outside its folder, and is not copied.")
    return files


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain a JSON object.")
    return content


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def require_format(content: dict[str, Any], newest: int, place: Path) -> None:
    version = content.get("format_version", newest)
    if type(version) is not int or version < 1:
        raise UserError(f"{place} is damaged: its format_version is {version!r}.")
    if version > newest:
        raise UserError(f"{place} has format_version {version}, from a later release. Upgrade torchtune-neuron.")


def json_line(value: Any) -> str:
    """Returns one line of JSONL. Non-ASCII text is kept, except three characters that may be read as newlines."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}) + "\n"


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a hidden file to fill, and then renames it to `path`. After any failure, `path` is unchanged.

    If `path` is a link, its target is replaced. A replaced file keeps its permissions. A device or a pipe is written
    to directly.
    """
    if path.exists() and not (path.is_file() or path.is_dir()):
        yield path
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(exist_ok=False)
        if target.is_file():
            shutil.copymode(target, partial)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())  # some file systems report a full quota only now
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
