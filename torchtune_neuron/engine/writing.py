"""Writes a model as a Hugging Face folder or a PEFT adapter. Every process writes its own shards."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch

from torchtune_neuron.checkpoint.adapter import ADAPTER_WEIGHTS, StoredAdapter, write_adapter_config
from torchtune_neuron.checkpoint.merging import write_merged
from torchtune_neuron.checkpoint.model_files import write_model
from torchtune_neuron.checkpoint.on_grid import STORED_DTYPE, on_grid
from torchtune_neuron.checkpoint.rounding import round_stochastically
from torchtune_neuron.checkpoint.weight_map import Shard, WeightMap
from torchtune_neuron.checkpoint.writing import Part
from torchtune_neuron.engine.runtime import Runtime
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.models.names import PEFT_PREFIX, transformers_name
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.utils.hub import ModelFiles


class ModelWriter:
    """Writes a model's folders. In each method, `summary` is the sentence for the folder's model card."""

    def __init__(self, runtime: Runtime, model: TransformerDecoder) -> None:
        self._runtime, self._model = runtime, model
        runtime.placement.reshard(model)
        self.weight_map = WeightMap(model)
        self.trained_dtype = PRECISIONS[runtime.config.dtype].trained

    @cached_property
    def _rounding_seed(self) -> int:
        return self._runtime.job.base.rounding_seed(self._runtime.config.seed)

    @property
    def final_dtype(self) -> torch.dtype:
        return STORED_DTYPE if self._runtime.job.rounding else self._runtime.job.base.dtype or self.trained_dtype

    @property
    def exports_as_trained(self) -> bool:
        """Whether a checkpoint's weights are byte-identical to the final model's."""
        return not self._runtime.job.rounding and set(self._final_dtypes().values()) == {self.trained_dtype}

    def shards(self) -> dict[str, Shard]:
        """Returns this process's shards of the tensors that `write` writes."""
        runtime, pieces = self._runtime, self.weight_map.pieces
        shards = dict(runtime.placement.held(self._model))
        if not runtime.lora_spec:
            return shards
        trained = runtime.placement.trainable(self._model)
        return {
            name: shard
            for name, shard in shards.items()
            if name in trained or pieces[name][0].name.startswith(PEFT_PREFIX)
        }

    def write(
        self, folder: Path, summary: str, *, as_trained: bool = False, shards: dict[str, Shard] | None = None
    ) -> None:
        """Writes the whole model, by default in the base model's dtypes. Under LoRA, writes the adapter, unrounded.

        When it is given copies of the `shards`, it uses no device and no collective, so a thread can call it.
        """
        runtime, base, shards = self._runtime, self._runtime.job.base, shards or self.shards()
        if runtime.lora_spec:

            def rename(name: str) -> str:
                name = PEFT_PREFIX + name if name in base.architecture.head.stored_names else name
                return transformers_name(base.loaded_name(name))

            self.weight_map.save(
                folder / ADAPTER_WEIGHTS,
                shards,
                None,
                is_main=runtime.group.is_main,
                rename=rename,
                must_be_finite=True,
            )
        else:
            shapes = self.weight_map.shapes
            dtypes = dict.fromkeys(shapes, self.trained_dtype) if as_trained else self._final_dtypes()
            is_on_grid = runtime.job.rounding and not as_trained
            parts = self._on_grid(shards) if is_on_grid else self._rounded(shards, dtypes)
            write_model(folder, base, shapes, parts, dtypes, runtime.group)
        self.write_sidecars(folder, self.trained_dtype if as_trained else self.final_dtype, summary)

    def write_sidecars(self, folder: Path, dtype: torch.dtype, summary: str) -> None:
        runtime = self._runtime
        if runtime.group.is_main:
            runtime.sidecars.write(folder, None if runtime.lora_spec else dtype, summary)
            if runtime.lora_spec:
                write_adapter_config(folder, runtime.lora_spec, runtime.job.base, runtime.config.seed)

    def write_merged(self, folder: Path, adapter: Path, summary: str) -> float:
        """Writes the base with a stored adapter merged in, and returns the relative error of its rounding."""
        runtime = self._runtime
        weights = runtime.adapted_weights(StoredAdapter(ModelFiles.find(str(adapter))))
        if runtime.group.is_main:
            runtime.sidecars.write(folder, self.final_dtype, summary)
        return write_merged(folder, runtime.job.base, weights, runtime.group)

    def _rounded(self, shards: dict[str, Shard], dtypes: dict[str, torch.dtype]) -> Iterator[Part]:
        for name, region, values in self.weight_map.parts(shards):
            yield name, region, round_stochastically(values, dtypes[name], self._rounding_seed, name, region)

    def _on_grid(self, shards: dict[str, Shard]) -> Iterator[Part]:
        job = self._runtime.job
        assert job.rounding is not None
        for name, region, values in self.weight_map.parts(shards):
            yield name, region, on_grid(job.base, name, values, job.rounding)

    def _final_dtypes(self) -> dict[str, torch.dtype]:
        if self._runtime.job.rounding:
            return dict.fromkeys(self.weight_map.shapes, STORED_DTYPE)
        return self._runtime.job.base.dtypes(self.weight_map.shapes, self.trained_dtype)
