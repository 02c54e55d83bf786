"""Uploads a model folder. The same commit removes any older files that a loader would pick instead of the new ones."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HFValidationError

from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER
from torchtune_neuron.exporting.local_paths import ADAPTER_CONFIG, BASE_KEY, published_contents
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.files import read_json_if_present
from torchtune_neuron.utils.hub import WEIGHT_FILES, shard_names
from torchtune_neuron.utils.record_names import ADAPTER_RECORD

_WEIGHTS = r"(\.safetensors)?(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_ADAPTER_FILES = re.compile(rf"adapter_model{_WEIGHTS}|adapter_config\.json|{re.escape(ADAPTER_RECORD)}")
_MODEL_FILES = re.compile(rf"(model|pytorch_model|consolidated){_WEIGHTS}|(config|params)\.json")
_PROMPT_FILES = re.compile(
    r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja|tokenizer\.model(\.v\d+)?|merges\.txt|vocab\.txt"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|generation_config|prompting)\.json"
)
_PROCESSOR_FILES = re.compile(r"((video_)?pre)?processor_config\.json")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def upload(folder: Path, name: str, token: str | None, *, private: bool, base: str | None = None) -> str:
    """Uploads a folder without its resume state, and returns the repository's address."""
    if base and not _HUB_ID.fullmatch(base):
        raise UserError(f"--base-model {base} is not a Hub id such as Qwen/Qwen3-4B.")
    files: dict[str, Path | bytes] = {**_files_of(folder), **published_contents(folder, base)}
    _require_weights(folder, files)
    adapter = files.get(ADAPTER_CONFIG)
    adapter_config = (
        json.loads(adapter) if isinstance(adapter, bytes) else read_json_if_present(folder / ADAPTER_CONFIG)
    )
    api = HfApi(token=token)
    try:
        repository = api.create_repo(name, private=private, exist_ok=True)
        before = api.model_info(repository.repo_id)
        if private and not before.private:
            raise UserError(f"{name} exists and is public. Add --public to upload there, or choose another name.")
        present = [file.rfilename for file in before.siblings or ()]
        stale = _superseded(present, files, contains_base=adapter_config.get(BASE_KEY) == repository.repo_id)
        api.create_commit(
            repository.repo_id,
            [*map(CommitOperationDelete, stale), *(CommitOperationAdd(path, file) for path, file in files.items())],
            commit_message="Upload with torchtune-neuron",
            parent_commit=before.sha,  # fails if another upload came in between, whose files we have not listed
        )
    except HFValidationError:
        raise UserError(f"'{name}' is not a Hub id such as your-name/your-model.") from None
    except UserError:
        raise
    except Exception as error:  # the HTTP client's errors have no common base class, and may quote the token
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise UserError(
                f"You may not write to {name}. Log in with `hf auth login`, using a token that has write access."
            ) from None
        raise TuneError(
            f"The upload to {name} failed ({status or type(error).__name__}). Run the command again to continue."
        ) from None
    if stale:
        log.info(f"Removed the older model's files, which the repository's history keeps: {', '.join(stale)}")
    return str(repository)


def _files_of(folder: Path) -> dict[str, Path]:
    paths = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file())
    return {
        path.as_posix(): folder / path
        for path in paths
        if path.parts[0] != RESUME_FOLDER and not any(part.startswith(".") for part in path.parts)
    }


def _require_weights(folder: Path, names: Collection[str]) -> None:
    """Refuses a folder with missing weights, since uploading it would delete the repository's complete ones."""
    indexes = [folder / index for name in WEIGHT_FILES if (index := f"{name}.index.json") in names]
    if missing := [shard for index in indexes[:1] for shard in shard_names(index) if shard not in names]:
        raise UserError(f"{folder} lacks {missing[0]}, which {indexes[0].name} lists. Give a complete model folder.")
    if not any(name.endswith((".safetensors", ".bin")) for name in names):
        raise UserError(f"{folder} contains no weights. Give a run's final/ or adapter/ folder.")


def _superseded(present: list[str], new: Collection[str], *, contains_base: bool) -> list[str]:
    """Returns the repository's files that belong to an older model. The new adapter's own base model is kept."""
    kinds = [_ADAPTER_FILES]
    if not contains_base or "config.json" in new:
        kinds.append(_MODEL_FILES)
    if any(name.startswith("tokenizer") and _PROMPT_FILES.fullmatch(name) for name in new):
        kinds.append(_PROMPT_FILES)
    if _MODEL_FILES in kinds or any(map(_PROCESSOR_FILES.fullmatch, new)):
        kinds.append(_PROCESSOR_FILES)
    return [name for name in present if name not in new and any(kind.fullmatch(name) for kind in kinds)]
