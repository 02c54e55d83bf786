"""A model's config, tokenizer and prompt format inside its GGUF file, so that the file alone can be loaded here.

llama.cpp's own keys cannot be turned back into those exactly. They are stored as one more key: a zip file, in base64.
"""

import base64
import hashlib
import io
import tempfile
import zipfile
import zlib
from pathlib import Path

import gguf
import torch
from filelock import FileLock

from torchtune_neuron.checkpoint.folders import atomic_folder, is_own_file
from torchtune_neuron.exporting.local_paths import published_contents
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import cache_dir, make_private
from torchtune_neuron.utils.host_group import HostGroup

KEY = "torchtune_neuron.sidecars.v1"
_MOST_BYTES, _MOST_FILES = 1 << 28, 100  # the largest tokenizers take about 35 MB


def add_sidecars(header: gguf.GGUFWriter, saved: SavedModel) -> None:
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        saved.sidecars().write(folder := Path(name), torch.float32, "")
        (folder / "README.md").unlink()
        public = published_contents(folder, None)
        for file in filter(Path.is_file, sorted(folder.rglob("*"))):
            inner = file.relative_to(folder).as_posix()
            # A ZipInfo has a fixed date, so that the same model always gives the same file.
            archive.writestr(zipfile.ZipInfo(inner), public.get(inner) or file.read_bytes(), zipfile.ZIP_DEFLATED)
    header.add_string(KEY, base64.b64encode(packed.getvalue()).decode())


def unpacked_sidecars(reader: gguf.GGUFReader, file: Path) -> Path | None:
    """Returns a folder in the cache with a GGUF file's sidecars, or None if it has none."""
    if (field := reader.get_field(KEY)) is None:
        return None
    text = field.parts[-1].tobytes()
    make_private(parent := cache_dir() / "gguf")
    folder = parent / hashlib.sha256(text).hexdigest()[:32]
    try:
        with FileLock(parent / "unpacking"), zipfile.ZipFile(io.BytesIO(base64.b64decode(text))) as archive:
            members = [each for each in archive.infolist() if _is_sidecar(each.filename)]
            if len(members) > _MOST_FILES or sum(each.file_size for each in members) > _MOST_BYTES:
                raise ValueError("they are too large")
            if not folder.is_dir():
                with atomic_folder(folder, HostGroup()) as partial:
                    archive.extractall(partial, members)
    except (ValueError, zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError) as error:
        raise UserError(f"The config and tokenizer in {file} cannot be read: {error}. Export it again.") from None
    return folder


def _is_sidecar(name: str) -> bool:
    """An adapter's config is left out, as it would name another model to fetch."""
    return is_own_file(name) and not name.startswith("adapter_") and not name.endswith((".bin", ".pt"))
