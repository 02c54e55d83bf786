"""A model folder's config.json: read as an architecture, and written again with what training changed."""

from pathlib import Path
from typing import Any

from torchtune_neuron.checkpoint.reading import StoredTensors, refuse_other_folders
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.models.families import WRAPPERS, read_architecture
from torchtune_neuron.models.names import HEAD
from torchtune_neuron.modules import Architecture
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json
from torchtune_neuron.utils.hub import WEIGHT_FILES, ModelFiles

_TIED = "tie_word_embeddings"
_DROPPED = ("_name_or_path", "auto_map", "quantization_config")


def stored_architecture(files: ModelFiles) -> Architecture:
    file: Path = files.folder / "config.json"
    if not file.is_file():
        if (files.folder / "adapter_config.json").is_file():
            raise UserError(f"{files.name} is an adapter. Set model= to its base, and lora.init_from={files.name}.")
        refuse_other_folders(files.folder)
        final = RunFolder(files.folder).final
        hint = f" Did you mean {final}?" if final.is_dir() else ""
        raise UserError(f"{files.name} holds no config.json, so it is not a Hugging Face model.{hint}")
    architecture = read_architecture(config := read_json(file), str(file))
    if config["model_type"] in WRAPPERS and not (_TIED in config and config[_TIED] == config["text_config"].get(_TIED)):
        # A wrapper and its text model have defaults of their own, and versions of transformers heed either one.
        has_head = _has_head(files)
        if has_head is False or (has_head and not config["text_config"].get(_TIED, config["model_type"] == "gemma3")):
            return read_architecture(config | {_TIED: not has_head}, str(file))
    return architecture


def _has_head(files: ModelFiles) -> bool | None:
    """Whether the weights hold a head; None in a folder that has no weights."""
    index = files.folder / f"{WEIGHT_FILES[0]}.index.json"
    if index.is_file():
        return any(name.endswith(HEAD) for name in read_json(index).get("weight_map", ()))
    files.fetch_weights()
    is_there = any(any(files.folder.glob(f"{name}*")) for name in WEIGHT_FILES)
    return HEAD in StoredTensors.find(files.folder).shapes if is_there else None


def exported_config(
    wrapper: dict[str, Any] | None, now: Architecture, then: Architecture, dtype: str
) -> dict[str, Any]:
    """The config.json of a model that started as `then`, inside the `wrapper` that it came in."""
    dtypes = {"dtype": dtype, "torch_dtype": dtype}
    if wrapper is None:
        return _kept(now.hf_config) | dtypes
    changes = {key: value for key, value in now.hf_config.items() if value != then.hf_config.get(key)}
    text = _kept(wrapper["text_config"]) | changes
    text |= {key: dtype for key in dtypes if text.get(key)}
    return _kept(wrapper) | {"text_config": text} | dtypes | ({_TIED: now.tied} if then.tied and not now.tied else {})


def _kept(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _DROPPED}
