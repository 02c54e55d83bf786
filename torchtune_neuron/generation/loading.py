"""Loads a model folder, an adapter or a run's result on one device, for inference."""

from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from torchtune_neuron.backends import Backend, backend_for, host_backend
from torchtune_neuron.checkpoint.adapted_weights import AdaptedWeights
from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, StoredAdapter
from torchtune_neuron.checkpoint.building import build_model
from torchtune_neuron.checkpoint.prompting import Prompting
from torchtune_neuron.checkpoint.reading import Read
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.sidecars import GENERATION_CONFIG, SidecarFiles
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.checkpoint.weight_map import Shard, WeightMap
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.generation.kernel_trial import forward_trial
from torchtune_neuron.generation.recent_features import RecentFeatures
from torchtune_neuron.kernel_check.comparison import fall_back_if_faulty, is_worth_checking
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.tokenizers import ChatFormat, load_tokenizer
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json_if_present
from torchtune_neuron.utils.host_group import HostGroup
from torchtune_neuron.utils.hub import ModelFiles

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class LoadedModel:
    model: TransformerDecoder
    backend: Backend
    chat_format: ChatFormat
    stop_tokens: frozenset[int]
    image_refusal: str = "The model was loaded without its vision tower."  # the reason, if `model.vision` is None
    labels: tuple[str, ...] = ()  # the class labels of training


class SavedModel:
    """A model, an adapter or a run on disk, not yet loaded. For a run's folder, the final model is used."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        chat_format: ChatFormat | None = None,
        *,
        base_model: str | None = None,
    ) -> None:
        """`base_model` replaces the recorded location of the model that this one was finetuned from."""
        run = RunFolder(Path(name).expanduser())
        if run.has_settings():
            if not (result := run.result()):
                raise UserError(f"The run in {name} has not finished. Pass one of its step_N folders instead.")
            name = str(result)
        self.files = files = ModelFiles.find(name, revision)
        is_adapter = (files.folder / ADAPTER_CONFIG).is_file() and not (files.folder / "config.json").is_file()
        self.adapter = StoredAdapter(files) if is_adapter else None
        self._base_model = base_model
        self.frozen_as: LoRASpec | None = None  # if set, the weights are quantized as they are under such adapters
        self.base = ModelSource(_base_of(self.adapter, base_model) if self.adapter else files)
        self.run: dict[str, Any] = RunFolder(files.folder.parent).settings()
        self.prompting = Prompting.read(files.folder)  # None for a model that was not trained here
        self._own = files if not self.adapter or self.adapter.has_tokenizer else self.base.files or files
        if self.adapter and not self.prompting and self.base.files:
            self.prompting = Prompting.read(self.base.files.folder)
        self.chat_format = chat_format or self.new_chat_format()
        if self.adapter:
            self.base = self.adapter.fitted(self.base)

    def new_chat_format(self, template: str | None = None, max_image_tokens: int | None = None) -> ChatFormat:
        """Returns the format of training, or one with another template. An adapter's image settings come first."""
        chat_format = (self.prompting or Prompting()).chat_format(load_tokenizer(self._own.folder), template)
        folders = [files.folder for files in (self.files, self.base.files) if files]
        return chat_format.with_images_of(folders, max_image_tokens)

    def cover(self, token: int) -> None:
        """Makes `load` enlarge the embedding if it lacks `token`, as it may lack a tokenizer's last tokens."""
        if token >= self.base.architecture.vocab_size:
            self.base = self.base.with_vocabulary(self.chat_format.tokenizer.vocab_size)

    def with_vision(self) -> "SavedModel":
        """Returns this model with its vision tower and projector. Raises `UserError` if it cannot take images."""
        self.chat_format.require_image_processor()
        seeing = copy(self)
        seeing.base = self.base.with_vision()
        return seeing

    def for_data(self, dataset: Dataset) -> "SavedModel":
        """Returns this model with what a dataset needs: an embedding for each token, and a tower for any images."""
        fitted = self.with_vision() if dataset.has_images else copy(self)
        fitted.cover(dataset.largest_token)
        return fitted

    @property
    def writes_text(self) -> bool:
        """Whether this is a language model, and not a reward model."""
        return self.base.architecture.head.writes_text

    @property
    def labels(self) -> tuple[str, ...]:
        """The answers of training, if they were class labels."""
        return tuple(self.prompting.labels) if self.prompting else ()

    @property
    def dataset_options(self) -> dict[str, Any]:
        """The dataset options that converted the model's training rows into chats."""
        return self.prompting.row_options if self.prompting else {}

    def own_files(self) -> list[Path]:
        """Returns the files that the model is read from, with those of an adapter's base."""
        folders = {files.folder for files in (self.files, self.base.files) if files}
        return [file for folder in folders for file in folder.iterdir() if file.suffix != ".jsonl"]

    @property
    def stop_tokens(self) -> frozenset[int]:
        return stop_tokens(self._own.folder, self.chat_format)

    def sidecars(self) -> SidecarFiles:
        """Returns the files that accompany a copy of the model's weights."""
        stops = _listed_stop_tokens(self._own.folder)
        return SidecarFiles(self.base, self.chat_format, stops, self.prompting or Prompting())

    def weights(self, encoding_device: torch.device | str = "cpu") -> Read:
        """Returns a function that reads the weights, with any adapter merged in."""
        if self.frozen_as:
            return AdaptedWeights(self.base, self.frozen_as, None, device=encoding_device).merged
        return self.adapted_weights(encoding_device).merged if self.adapter else self.base.read

    def adapted_weights(self, encoding_device: torch.device | str = "cpu") -> AdaptedWeights:
        assert self.adapter is not None
        self.adapter.require_base(self.base)
        return AdaptedWeights(self.base, self.adapter.lora_spec, self.adapter, device=encoding_device)

    def origin(self) -> "SavedModel | None":
        """Returns the model that this one was finetuned from, if that is recorded. It uses this model's chat format."""
        if self.adapter and self.base.files:
            name, revision = self.base.files.name, self.base.files.revision
        elif self._base_model:
            name, revision = self._base_model, None
        elif isinstance(recorded := self.run.get("model"), str):
            name, revision = _near(self.files.folder, recorded), self.run.get("model_revision")
        else:
            return None
        return self._asked_alike(name, revision)

    def related(self, recorded: str) -> "SavedModel":
        """Returns another model that this one's run names, such as its reference. It uses this model's chat format."""
        return self._asked_alike(_near(self.files.folder, recorded, ADAPTER_CONFIG), None)

    def _asked_alike(self, name: str, revision: str | None) -> "SavedModel":
        origin = SavedModel(name, revision, self.chat_format)
        origin.prompting = self.prompting
        origin.cover(min(self.base.architecture.vocab_size, self.chat_format.tokenizer.vocab_size) - 1)
        return origin

    def load(self, device: str, dtype: str, *, scores: bool = False, images: bool = False) -> LoadedModel:
        """Loads the model. It must be a reward model if `scores`, and otherwise a language model.

        `images` is for a caller that may be given images later. It adds the vision tower, if that is possible.
        """
        if images:
            try:
                return self.with_vision().load(device, dtype, scores=scores)
            except UserError as error:  # the next call raises it again, unless it was about images
                refusal = str(error)
            return replace(self.load(device, dtype, scores=scores), image_refusal=refusal)
        head = self.base.architecture.head
        if scores and head.writes_text:
            raise UserError(f"{self.files.name} is not a reward model. Train one with the reward_model recipe.")
        if not scores and not head.writes_text:
            raise UserError(f"{self.files.name} is {head.description}, and writes no text.")
        if dtype not in ("auto", *_DTYPES):
            raise UserError(f"dtype must be auto, {', '.join(_DTYPES)}, not {dtype!r}.")
        backend = backend_for(device)
        if backend.is_static:  # generation has a new shape at every token
            backend = host_backend()
        backend.require()
        backend.start(with_process_group=False)
        read = self.weights(backend.encoding_device)
        weight_dtype = _DTYPES[backend.auto_dtype() if dtype == "auto" else dtype]
        compute_dtype = weight_dtype if weight_dtype == torch.float16 else None  # the residual stream overflows fp16
        if is_worth_checking(backend, is_compiled=False):
            fall_back_if_faulty(backend, [forward_trial(self.base, weight_dtype, compute_dtype)], HostGroup())
        model = build_model(self.base, weight_dtype, compute_dtype, frozen=True).eval()
        backend.allocate(model)
        weight_map = WeightMap(model)
        for name, parameter in model.named_parameters():
            weight_map.load(name, Shard.whole(parameter), read)
        model.tie_weights()
        backend.tune(model, backend.tuned_classes(is_compiled=False))
        model.vocabulary = backend.vocabulary(is_compiled=False)
        if model.vision:
            model.vision.features = RecentFeatures(model.vision)  # type: ignore[method-assign]
        return LoadedModel(model, backend, self.chat_format, self.stop_tokens, labels=self.labels)


def stop_tokens(folder: Path | None, chat_format: ChatFormat) -> frozenset[int]:
    """Returns the tokens that end an answer: those in the model's generation config, and those its template writes."""
    return frozenset((*_listed_stop_tokens(folder), *chat_format.end_tokens))


def _listed_stop_tokens(folder: Path | None) -> list[int]:
    return as_list(read_json_if_present(folder / GENERATION_CONFIG).get("eos_token_id")) if folder else []


def _base_of(adapter: StoredAdapter, base_model: str | None) -> ModelFiles:
    if base_model:
        return ModelFiles.find(base_model, adapter.base_revision if base_model == adapter.base_name else None)
    try:
        return ModelFiles.find(_near(adapter.files.folder, adapter.base_name), adapter.base_revision)
    except UserError as error:
        raise UserError(
            f"Cannot find the base model of the adapter {adapter.files.name}. {error} To say where it is now, add "
            "--base-model FOLDER_OR_HUB_ID, or base_model= in Python."
        ) from None


def _near(folder: Path, name: str, *other_marks: str) -> str:
    """Resolves a model's path that `folder` records: from the working folder, or else from the nearest one above it.

    A relative path starts at the working folder of training, which is rarely today's and is usually above the run.
    """
    own = (folder, RunFolder(folder.parent).final)
    places = [(start / name).resolve() for start in (Path(), folder, *folder.parents)] if name else []
    models = (place for place in places if any((place / mark).is_file() for mark in ("config.json", *other_marks)))
    return next((str(place) for place in models if place not in own), name)
