"""torchtune's checkpointer, for scripts that load and save whole state dicts. Recipes stream tensors instead."""

import re
import shutil
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.folders import atomic_folder, remove_folder
from torchtune_neuron.checkpoint.reading import StoredTensors, listed_files
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.sidecars import GENERATION_CONFIG
from torchtune_neuron.checkpoint.writing import Header, group_into_files, write_tensors
from torchtune_neuron.models.convert_weights import hf_to_tune, tune_to_hf
from torchtune_neuron.models.families import read_architecture
from torchtune_neuron.utils.errors import UserError, suggest
from torchtune_neuron.utils.files import own_files, read_json_if_present, write_json
from torchtune_neuron.utils.host_group import HostGroup
from torchtune_neuron.utils.hub import LICENCE_FILES, TOKENIZER_FILES, WEIGHT_FILES

_RECIPE_STATE = "recipe_state.pt"


class ModelType(Enum):
    """Accepted for compatibility with torchtune. The architecture is always read from config.json."""

    LLAMA2 = "llama2"
    LLAMA3 = "llama3"
    LLAMA3_2 = "llama3_2"
    MISTRAL = "mistral"
    GEMMA = "gemma"
    GEMMA2 = "gemma2"
    GEMMA3 = "gemma3"
    QWEN2 = "qwen2"
    QWEN3 = "qwen3"


class FullModelHFCheckpointer:
    def __init__(
        self,
        checkpoint_dir: str | Path,
        checkpoint_files: Any = None,
        model_type: ModelType | str | None = None,
        output_dir: str | Path | None = None,
        adapter_checkpoint: str | None = None,
        recipe_checkpoint: str | None = None,
        resume_from_checkpoint: bool = False,
        safe_serialization: bool = True,
        should_load_recipe_state: bool = False,
        *,
        keep_last_n_checkpoints: int | None = None,
        enable_dcp: bool = False,
    ) -> None:
        """Detects the files unless `checkpoint_files` lists them. `safe_serialization=False` writes `.bin` files."""
        if isinstance(model_type, str) and model_type.upper() not in ModelType.__members__:
            raise UserError(
                f"model_type {model_type} is not supported. {suggest(model_type, [m.value for m in ModelType])}"
            )
        if enable_dcp:
            raise UserError("enable_dcp is not supported. Remove it: sharded runs write Hugging Face folders directly.")
        self._folder, self._files = Path(checkpoint_dir).expanduser(), listed_files(checkpoint_files)
        self._output = Path(output_dir).expanduser() if output_dir else None
        if not self._folder.is_dir():
            raise UserError(f"There is no folder {self._folder}.")
        if self._output and self._output.resolve().is_relative_to(self._folder.resolve()):
            raise UserError(f"output_dir {self._output} is inside the model's own folder. Choose another.")
        self._safe, self._keep = safe_serialization, keep_last_n_checkpoints
        self._resumes = resume_from_checkpoint or should_load_recipe_state
        config = read_json_if_present(self._folder / "config.json")
        self._architecture = read_architecture(config, str(self._folder / "config.json")) if config else None

    def load_checkpoint(self) -> dict[str, Any]:
        """Returns the weights under "model". A resume loads the newest intermediate checkpoint and its recipe state."""
        state: dict[str, Any] = {}
        if self._resumes:
            resumable = [folder for folder in self._saved() if (folder / _RECIPE_STATE).is_file()]
            if not resumable:
                raise UserError(f"{self._output} contains no checkpoint with {_RECIPE_STATE} to resume from.")
            stored = StoredTensors.find(resumable[-1])
            state = torch.load(resumable[-1] / _RECIPE_STATE, map_location="cpu", weights_only=True)
        else:
            stored = StoredTensors.of_model(self._folder, self._files)
        weights = hf_to_tune({name: stored.read(name).clone() for name in stored.shapes})
        # hf_to_tune drops an output head that equals the embedding, but an untied model still needs the head.
        is_untied = self._architecture and not self._architecture.tied
        if is_untied and "head.weight" not in weights and "lm_head.weight" in stored.shapes:
            weights["head.weight"] = weights["embedding.weight"].clone()
        return {**state, "model": weights}

    def save_checkpoint(
        self,
        state_dict: dict[str, Any],
        epoch: int = 0,
        intermediate_checkpoint: bool = False,
        adapter_only: bool = False,
        *,
        step: int | None = None,
        max_shard_size: str | int = "5GB",
        dir_prefix: str = "epoch",
    ) -> Path:
        """Writes `state_dict["model"]` as a Hugging Face folder, and returns the folder's path."""
        if self._output is None:
            raise UserError("save_checkpoint needs the checkpointer's output_dir.")
        if adapter_only or "adapter" in state_dict:
            raise UserError("This checkpointer saves only full models. To save an adapter, run a recipe with `lora`.")
        weights = tune_to_hf(state_dict["model"])
        folder = self._output / f"{dir_prefix}_{epoch}" if step is None else RunFolder(self._output).checkpoint(step)
        with atomic_folder(folder, HostGroup()) as partial:
            self._write_weights(partial, weights, _bytes(max_shard_size))
            for pattern in (*TOKENIZER_FILES, *LICENCE_FILES, GENERATION_CONFIG):
                for file in own_files(self._folder, pattern, namesakes=pattern not in LICENCE_FILES):
                    (target := partial / file.relative_to(self._folder)).parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, target)
            if self._architecture:
                embedding = state_dict["model"]["embedding.weight"]
                dtype = dict.fromkeys(("dtype", "torch_dtype"), str(embedding.dtype).removeprefix("torch."))
                config = self._architecture.with_vocabulary(len(embedding)).hf_config
                write_json(partial / "config.json", config | dtype)
            if intermediate_checkpoint:
                torch.save({key: value for key, value in state_dict.items() if key != "model"}, partial / _RECIPE_STATE)
        if self._keep:
            for old in self._saved()[: -self._keep]:
                remove_folder(old)
        return folder

    def _write_weights(self, folder: Path, weights: dict[str, Tensor], limit: int) -> None:
        headers = {name: Header(tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()}
        if self._safe:
            parts = ((name, (), tensor) for name, tensor in weights.items())
            write_tensors(folder / WEIGHT_FILES[0], headers, parts, is_main=True, limit=limit)
            return
        for file, names in group_into_files(folder / WEIGHT_FILES[1], headers, limit, write_index=True).items():
            torch.save({name: weights[name].detach().to("cpu", copy=True) for name in names}, file)

    def _saved(self) -> list[Path]:
        """Returns the saved checkpoints, oldest first."""
        present = self._output.glob("*_*") if self._output else ()
        folders = [path for path in present if re.fullmatch(r"(epoch|step)_\d+", path.name)]
        return sorted(folders, key=lambda folder: (folder.stat().st_mtime_ns, int(folder.name.partition("_")[2])))


def _bytes(size: str | int) -> int:
    if not (found := re.fullmatch(r"([\d.]+)\s*([KMGT]?)B?", str(size).upper())):
        raise UserError(f"max_shard_size must be a size such as 5GB, not '{size}'.")
    return int(float(found[1]) * 1000 ** " KMGT".index(found[2] or " "))
