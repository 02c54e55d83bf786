"""The model that a run starts from: its architecture, its files and its weights."""

import copy
import dataclasses
import hashlib
import re
import statistics
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.model_config import exported_config, stored_architecture
from torchtune_neuron.checkpoint.reading import Region, StoredTensors, listed_files
from torchtune_neuron.checkpoint.rounding import Reader, in_gaps, is_narrower, nearest_is_biased
from torchtune_neuron.checkpoint.weight_map import WeightMap
from torchtune_neuron.config.component import Component
from torchtune_neuron.config.schema import Config
from torchtune_neuron.models.families import WRAPPERS
from torchtune_neuron.models.heads import head_named
from torchtune_neuron.models.names import EMBEDDING, HEAD
from torchtune_neuron.modules import Architecture, Linear, TransformerDecoder
from torchtune_neuron.modules.head import Head
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json_if_present
from torchtune_neuron.utils.hub import ModelFiles
from torchtune_neuron.utils.seeds import derive_seed

_ROWS_AT_ONCE = 4096
_SAMPLE = 1 << 20  # elements that stand for all the weights


class ModelSource:
    """A model's architecture, files and weights. The weights are fetched when they are first needed."""

    def __init__(
        self,
        files: ModelFiles | None,
        builder: Component | None = None,
        weight_files: list[str] | None = None,
        seed: int = 0,
    ) -> None:
        """Without `files`, the weights are drawn at random."""
        self.files, self._builder, self._weight_files, self._seed = files, builder, weight_files, seed
        if builder is None:
            assert files is not None
            self._original = stored_architecture(files)
        else:
            self._original = self._build_original().architecture
            if files and (files.folder / "config.json").is_file():
                self._original = _agreeing(self._original, stored_architecture(files), builder, files)
        self.architecture = self._original
        self._changed_from: ModelSource | None = None  # the source as it is stored, which opens the weights
        self._mean_rows: dict[str, Tensor] = {}
        self._near_values_of: dict[torch.dtype, bool] = {}

    @classmethod
    def of(cls, config: Config) -> "ModelSource":
        if isinstance(config.model, str):
            return cls(ModelFiles.find(config.model, config.model_revision), seed=config.seed)
        if config.checkpointer is None:
            return cls(None, config.model, seed=config.seed)
        section = config.checkpointer
        given = section.arguments if isinstance(section, Component) else vars(section)
        if "checkpoint_dir" not in given:
            raise UserError("'checkpointer.checkpoint_dir' is not set. Give the folder that holds the weights.")
        files = ModelFiles.find(str(given["checkpoint_dir"]), config.model_revision)
        return cls(files, config.model, listed_files(given.get("checkpoint_files")), config.seed)

    @property
    def name(self) -> str:
        return self.files.name if self.files else f"{self._builder and self._builder.path}, from scratch"

    @property
    def original_vocab_size(self) -> int:
        return self._original.vocab_size

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the stored weights."""
        return self.stored.dtypes[EMBEDDING] if self.stored else None

    @cached_property
    def wrapper(self) -> dict[str, Any] | None:
        """The config of the multimodal model whose text part this is, if any."""
        config = read_json_if_present(self.files.folder / "config.json") if self.files else {}
        return config if config.get("model_type") in WRAPPERS else None

    def config_to_export(self, dtype: torch.dtype) -> dict[str, Any]:
        config = exported_config(self.wrapper, self.architecture, self._original, str(dtype).removeprefix("torch."))
        return config | self.architecture.head.config_keys(config.get("model_type", ""))

    def dtypes(self, names: Iterable[str], default: torch.dtype) -> dict[str, torch.dtype]:
        """The dtype in which each of these tensors is stored. `default` serves for a model without files."""
        stored = self.stored.dtypes if self.stored else {}
        return {name: stored.get(name, self.dtype or default) for name in names}

    def with_vocabulary(self, size: int) -> "ModelSource":
        """This model with an embedding of at least `size` tokens."""
        if size <= self.architecture.vocab_size:
            return self
        return self._with(self.architecture.with_vocabulary(size))

    def with_head(self, kind: str | Head) -> "ModelSource":
        """This model with a kind of head. If it has another now, the new head's weights are drawn at random."""
        head, current = head_named(kind) if isinstance(kind, str) else kind, self.architecture.head
        # Before training starts, this refuses a model that could not be exported with the head.
        head.config_keys((self.wrapper or self.architecture.hf_config).get("model_type", ""))
        if head == current:
            return self
        if head.writes_text:
            raise UserError(f"{self.name} is {current.description}, and writes no text. Use {head.description}.")
        return self._with(self.architecture.with_head(head))

    def untied(self) -> "ModelSource":
        """This model with a copy of the embedding as its head, so that an adapter can change one and not the other."""
        if not self.architecture.head.writes_text:
            return self
        config = self.architecture.hf_config | {"tie_word_embeddings": False}
        config |= {"tie_embedding": False} if "tie_embedding" in config else {}
        return self._with(dataclasses.replace(self.architecture, tied=False, hf_config=config))

    def _with(self, architecture: Architecture) -> "ModelSource":
        changed = copy.copy(self)
        for name in list(vars(changed)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(changed, name)
        changed.architecture, changed._changed_from = architecture, self._changed_from or self
        changed._near_values_of = {}
        return changed

    def cover_vocabulary(self, size: int) -> None:
        self.architecture = self.with_vocabulary(size).architecture

    def add_score(self) -> None:
        self.architecture = self.with_head("score").architecture

    def untie(self) -> None:
        self.architecture = self.untied().architecture

    def build(self) -> TransformerDecoder:
        """Builds the model on the meta device."""
        model = self._build_original()
        if self.architecture != self._original:
            model.architecture = self.architecture
            model.resize_vocabulary(self.architecture.vocab_size)
        return model

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._template[1].shapes

    @cached_property
    def linear_layers(self) -> dict[str, Linear]:
        """The blocks' linear layers, on the meta device, by the stored names of their weights."""
        model, weight_map = self._template
        layers = ((path, each) for path, each in model.layers.named_modules() if isinstance(each, Linear))
        return {piece.name: each for path, each in layers for piece in weight_map.pieces[f"layers.{path}.weight"]}

    @cached_property
    def carried(self) -> list[str]:
        """The stored tensors that an export copies, since they are not trained, by their names in the files."""
        if not (stored := self.stored):
            return []
        unused = [each for name in self._unused_keys(stored) for each in stored.sources[name]]
        return [name for name in (*stored.left_out, *unused) if not name.endswith("rotary_emb.inv_freq")]

    @cached_property
    def stored(self) -> StoredTensors | None:
        if self._changed_from:
            return self._changed_from.stored
        if self.files is None:
            return None
        self.files.fetch_weights()
        folder = self.files.folder
        stored = StoredTensors.of_model(folder, self._weight_files)
        expected = self.shapes if self.architecture == self._original else WeightMap(self._build_original()).shapes
        stored.require(expected, "The weights do not fit the model's config.", spare=[HEAD, *self._unused_keys(stored)])
        if self._original.tied and HEAD in stored.shapes and not stored.read(HEAD).equal(stored.read(EMBEDDING)):
            raise UserError(
                f"{folder}: config.json says that the head is tied, but {HEAD} differs from the embedding. "
                "Set tie_word_embeddings to false there."
            )
        return stored

    @property
    def read(self) -> Reader:
        return Reader(self._read, self._seed_for_loading)

    def rounding_seed(self, seed: int) -> int:
        """The seed for rounding a model trained from this one. Stages with one seed would pile up the same noise."""
        return derive_seed("rounding", seed, self.fingerprint if self.stored else None)

    def is_stored_wider(self, name: str, dtype: torch.dtype) -> bool:
        return is_narrower(dtype, self.dtypes([name], dtype)[name])

    def lies_near_values_of(self, dtype: torch.dtype) -> bool:
        """Whether the weights look like those of a model in `dtype` plus a small update, as a checkpoint's do."""
        if dtype not in self._near_values_of:
            names = [name for name, shape in self.shapes.items() if len(shape) == 2]
            rows = {name: -(-_SAMPLE // (len(names) * self.shapes[name][1])) for name in names}
            sample = torch.cat([self._read(name, (slice(0, rows[name]),)).float().flatten() for name in names])
            self._near_values_of[dtype] = nearest_is_biased(in_gaps(sample, dtype))
        return self._near_values_of[dtype]

    def _seed_for_loading(self, name: str, dtype: torch.dtype) -> int | None:
        return self.rounding_seed(0) if self.is_stored_wider(name, dtype) and self.lies_near_values_of(dtype) else None

    def _read(self, name: str, region: Region) -> Tensor:
        if name not in self.shapes:
            raise UserError(f"The model has a parameter stored as {name}, but {self.name} has no such tensor.")
        name = EMBEDDING if name == HEAD and self._original.tied else name
        head = self.architecture.head
        if self.stored is None or (name in head.stored_names and head != self._original.head):
            return self._drawn(name)[region]
        rows = range(self.shapes[name][0])[region[0] if region else slice(None)]
        stored_rows = self.stored.shapes[name][0]
        if rows.stop <= stored_rows:
            return self.stored.read(name, region)
        # New tokens start as the mean of the others, which leaves the model's predictions nearly as they were.
        table = self.stored.read(name)
        if name not in self._mean_rows:
            sums = torch.stack([block.sum(0, dtype=torch.float64) for block in table.split(_ROWS_AT_ONCE)])
            self._mean_rows[name] = (sums.sum(0) / len(table)).to(table.dtype)
        new = self._mean_rows[name].expand(rows.stop - max(rows.start, stored_rows), -1)
        return torch.cat([table[rows.start :], new])[(slice(None), *region[1:])]

    @cached_property
    def fingerprint(self) -> str:
        """Tells this base from another of the same shape, also after it was saved again in another dtype."""
        names: tuple[str, ...] = (
            "model.norm.weight",
            "model.layers.0.self_attn.q_proj.weight",
            "model.layers.0.mlp.down_proj.weight",
        )
        if not self.shapes.keys() >= set(names):
            names = tuple(self.linear_layers)[:3]
        sample = torch.cat([self.read(name, (slice(0, 16),)).flatten() for name in names])
        return hashlib.sha256(sample.to(torch.bfloat16).view(torch.uint8).numpy().tobytes()).hexdigest()[:16]

    def weight_size(self) -> float:
        """The typical root mean square of the blocks' linear weights, from the first rows of each."""
        samples = (self.read(name, (slice(0, 16),)).float() for name in self.linear_layers)
        return statistics.median(sample.square().mean().sqrt().item() for sample in samples)

    @cached_property
    def _template(self) -> tuple[TransformerDecoder, WeightMap]:
        return (model := self.build()), WeightMap(model)

    @cached_property
    def _constants(self) -> dict[str, float]:
        """The starting values that modules declare, in their `initial`."""
        model, weight_map = self._template
        declared = ((path, getattr(module, "initial", {})) for path, module in model.named_modules())
        values = {f"{path}.{name}": value for path, initial in declared for name, value in initial.items()}
        return {piece.name: value for name, value in values.items() for piece in weight_map.pieces.get(name, ())}

    def _unused_keys(self, stored: StoredTensors) -> list[str]:
        """The key and value tensors that files still hold for the layers that borrow theirs."""
        borrows = [layer.kv_source is not None for layer in self.architecture.layers]
        starts = tuple(f"model.layers.{index}.self_attn." for index, each in enumerate(borrows) if each)
        return [name for name in stored.shapes if name.startswith(starts) and re.search(r"\.[kv]_(proj|norm)\.", name)]

    def _build_original(self) -> TransformerDecoder:
        with torch.device("meta"):
            model = self._builder() if self._builder else TransformerDecoder(self._original)
        if not isinstance(model, TransformerDecoder):
            raise UserError(f"model._component_ must build a TransformerDecoder, not a {type(model).__name__}.")
        return model

    def _drawn(self, name: str) -> Tensor:
        """Draws a tensor's starting values whole, by seed and name, so that every layout starts from the same."""
        shape = self.shapes[name]
        if name in self._constants:
            return torch.full(shape, self._constants[name])
        if len(shape) == 1:
            return torch.full(shape, 1 - self.architecture.norm_offset if name.endswith("norm.weight") else 0.0)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, name))
        return torch.empty(shape).normal_(std=self.architecture.init_std, generator=generator)


def _agreeing(built: Architecture, stored: Architecture, builder: Component, files: ModelFiles) -> Architecture:
    if built == stored:
        return stored
    name, ours, theirs = _first_difference("architecture", built, stored)
    raise UserError(
        f"{builder.path} has {name} {ours}, but the checkpoint's config.json gives {theirs}. "
        f"Use model={files.name}, with no checkpointer."
    )


def _first_difference(name: str, ours: Any, theirs: Any) -> tuple[str, Any, Any]:
    """The name of the first field in which two unequal architectures, layers or specs differ, and its two values."""
    if name == "layers":
        if len(ours) != len(theirs):
            return "num_layers", len(ours), len(theirs)
        return _first_difference("layer", *next(pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]))
    if type(ours) is type(theirs) and dataclasses.is_dataclass(ours) and name != "rope":
        for field in dataclasses.fields(ours):
            if field.compare and getattr(ours, field.name) != getattr(theirs, field.name):
                label = f"{name} width" if field.name == "width" else field.name
                return _first_difference(label, getattr(ours, field.name), getattr(theirs, field.name))
    return name, ours, theirs
