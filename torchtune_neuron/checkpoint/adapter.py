"""PEFT adapter folders, an adapter's starting values, and merging one into its base."""

import math
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.peft_options import (
    LORA_TENSOR,
    TABLE_COPY,
    require_supported_options,
    require_supported_tensors,
)
from torchtune_neuron.checkpoint.reading import Region, StoredTensors
from torchtune_neuron.checkpoint.rounding import Reader
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.models.heads import head_of_adapter
from torchtune_neuron.models.names import EMBEDDING, PEFT_PREFIX, TRAINED_ROWS, in_wrapper
from torchtune_neuron.modules.architecture import EXPERTS_TARGET
from torchtune_neuron.modules.experts.stacked import StackedLinear
from torchtune_neuron.modules.formats.table import format_of, setting_of
from torchtune_neuron.modules.lora import HEAD_TARGET, LoRASpec
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import read_json, read_json_if_present, require_format, write_json
from torchtune_neuron.utils.hub import ModelFiles
from torchtune_neuron.utils.seeds import derive_seed

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BASE_RECORD = "adapter_base.json"  # apart, since PEFT warns of keys that it does not know
_FORMAT_VERSION = 1


class StoredAdapter:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        if not (files.folder / ADAPTER_CONFIG).is_file():
            raise UserError(f"{files.name} holds no {ADAPTER_CONFIG}, so it is not a PEFT adapter.")
        self._config = config = read_json(files.folder / ADAPTER_CONFIG)
        self._record = read_json_if_present(files.folder / _BASE_RECORD)
        require_format(self._record, _FORMAT_VERSION, files.folder)
        require_supported_options(config, files.name)
        self.base_name: str = config.get("base_model_name_or_path") or ""
        self.base_revision: str | None = config.get("revision")
        self.vocab_size: int = self._record.get("vocab_size", 0)
        self.seed: int = self._record.get("seed", 0)  # of its run, so that every merge of it is rounded alike

    @property
    def has_tokenizer(self) -> bool:
        return any(
            (self.files.folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "tekken.json")
        )

    @cached_property
    def tensors(self) -> StoredTensors:
        self.files.fetch_weights()
        tensors = StoredTensors.find(self.files.folder, (ADAPTER_WEIGHTS, "adapter_model.bin"))
        require_supported_tensors(tensors.shapes, self._config, self.files.name)
        return tensors

    def require_only_text_model(self) -> None:
        """Refuses an adapter that changes more, such as a vision tower, since what we write would lack that part.

        Training on text alone leaves a tower's B matrices at zero, and such a part changes nothing.
        """
        for name in self.tensors.left_out:
            if ".lora_A." in name or ".lora_magnitude_vector" in name:
                continue
            if ".lora_B." not in name or self.tensors.read_stored(name).any():
                raise UserError(
                    f"The adapter {self.files.name} also changes a vision tower or another part outside the text model "
                    f"({name}), and the result would lack that change. Merge it with PEFT first, and use the merged "
                    "model."
                )

    @cached_property
    def lora_spec(self) -> LoRASpec:
        config, rank = self._config, self._config["r"]
        tokens = config.get("trainable_token_indices") or ()
        return LoRASpec(
            rank=rank,
            alpha=config.get("lora_alpha", 8) * (math.sqrt(rank) if config.get("use_rslora") else 1),
            targets=tuple(
                sorted({_target_of(name.partition(".lora_")[0]) for name in self.tensors.shapes if ".lora_A." in name})
            ),
            dropout=config.get("lora_dropout", 0.0),
            dora=bool(config.get("use_dora")),
            base_format=format_of(
                self._record.get("quantize_base", False), f"quantize_base in {self.files.folder / _BASE_RECORD}"
            ),
            tokens=tuple(next(iter(tokens.values())) if isinstance(tokens, dict) else tokens),
        )

    def fitted(self, base: ModelSource) -> ModelSource:
        """Returns the base with the vocabulary and the head that this adapter needs."""
        base = base.with_vocabulary(max(self.vocab_size, *(token + 1 for token in self.lora_spec.tokens), 0))
        if HEAD_TARGET in self.lora_spec.targets:
            base = base.untied()
        head = head_of_adapter(self._config)
        if head is None or head.writes_text:
            return base
        outputs = head.outputs(base.architecture.vocab_size)
        for name in head.stored_names:
            if self.tensors.shapes.get(PEFT_PREFIX + name) != (outputs, base.architecture.hidden_size):
                size = "one output" if outputs == 1 else f"{outputs} outputs"
                raise UserError(
                    f"The adapter {self.files.name} has task_type={head.peft_task}, but no head with {size}."
                )
        return base.with_head(head)

    def require_base(self, base: ModelSource, *, any_weights: bool = False) -> None:
        """Refuses a base that it was not made for. With `any_weights`, the shapes need only fit."""
        other = f"The adapter {self.files.name} is for {self.base_name or 'another base'}, and does not fit {base.name}"
        for name, shape in self.tensors.shapes.items():
            if match := LORA_TENSOR.fullmatch(name):
                weight, rank = base.shapes.get(f"{match['module']}.weight"), self.lora_spec.rank
                if weight is None or len(weight) != 2:
                    raise UserError(f"{other}: there is no place for {name}.")
                a, b = _adapter_shapes(base, match["module"], rank)
                expected = {"lora_A": a, "lora_B": b, "lora_m": weight[:1]}
                if shape != expected.get(match["kind"][:6], (len(self.lora_spec.tokens), weight[1])):
                    raise UserError(f"{other}: {name} is {list(shape)}.")
        for name in self.tensors.shapes:
            if (match := TABLE_COPY.fullmatch(name)) and not _is_the_bases(
                self.tensors.read(name), base, match["module"]
            ):
                raise UserError(
                    f"The adapter {self.files.name} brings its own {match['module']}, which differs from that of "
                    f"{base.name}. Merge it with PEFT first, and use the merged model."
                )
        if any_weights:
            return
        if self._record and self._record.get("fingerprint") != base.fingerprint:
            raise UserError(f"{other}: the shapes agree, but the weights are not those that it was trained on.")
        if not self._record and Path(self.base_name).name != Path(base.name).name:
            log.warning(f"The adapter {self.files.name} was made for {self.base_name}, not {base.name}.")

    def trained_rows(self, table: str) -> dict[int, Tensor]:
        name = f"{PEFT_PREFIX}{table}.{TRAINED_ROWS}"
        if name not in self.tensors.shapes:
            return {}
        return dict(zip(self.lora_spec.tokens, self.tensors.read(name), strict=True))


def stored_vocab_size(folder: Path) -> int:
    """The vocabulary size that a model's or an adapter's folder records, or 0."""
    return max(read_json_if_present(folder / name).get("vocab_size", 0) for name in (_BASE_RECORD, "config.json"))


def _target_of(module: str) -> str:
    return EXPERTS_TARGET if ".experts." in module else module.rpartition(".")[2]


def _adapter_shapes(base: ModelSource, module: str, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The shapes of a module's A and B."""
    (outputs, inputs), layer = base.shapes[f"{module}.weight"], base.linear_layers.get(f"{module}.weight")
    if isinstance(layer, StackedLinear):
        outputs, inputs, rank = layer.projection.outputs, layer.projection.inputs, rank * layer.projection.experts
    return (rank, inputs), (outputs, rank)


def _targets(lora_spec: LoRASpec, base: ModelSource) -> dict[str, object]:
    """What PEFT is told to adapt."""
    if not base.architecture.has_experts:
        # A vision tower has projections of the same names.
        in_text_model = rf"(.*language_model.*\.)?({'|'.join(lora_spec.targets)})"
        return {"target_modules": in_text_model if base.wrapper else list(lora_spec.targets)}
    # PEFT takes a bare `gate_proj` to mean the experts too, and at twice the rank.
    modules = [name.removesuffix(".weight") for name in (*base.linear_layers, HEAD_TARGET)]
    modules = [in_wrapper(each) if base.wrapper else each for each in modules if _target_of(each) in lora_spec.targets]
    return {
        "target_modules": [each for each in modules if _target_of(each) != EXPERTS_TARGET],
        "target_parameters": [each for each in modules if _target_of(each) == EXPERTS_TARGET] or None,
    }


def _is_the_bases(table: Tensor, base: ModelSource, module: str) -> bool:
    """Whether a table equals the base's, in the narrower of their dtypes."""
    own = base.read(f"{module}.weight" if f"{module}.weight" in base.shapes else EMBEDDING)
    return table.shape == own.shape and (table.equal(own.to(table.dtype)) or own.equal(table.to(own.dtype)))


def write_adapter_config(folder: Path, lora_spec: LoRASpec, base: ModelSource, seed: int) -> None:
    tokens = list(lora_spec.tokens)
    config: dict[str, object] = {
        "peft_type": "LORA",
        **base.architecture.head.peft_keys,
        "base_model_name_or_path": base.name,
        "revision": base.files.revision if base.files else None,
        "r": lora_spec.rank,
        "lora_alpha": lora_spec.alpha,
        "lora_dropout": lora_spec.dropout,
        **_targets(lora_spec, base),
        "use_dora": lora_spec.dora,
        "bias": "none",
    }
    if tokens:
        both = {"embed_tokens": tokens, "lm_head": tokens}
        config["trainable_token_indices"] = tokens if base.architecture.tied else both
    write_json(folder / ADAPTER_CONFIG, config)
    record = {"fingerprint": base.fingerprint, "vocab_size": base.architecture.vocab_size, "seed": seed}
    write_json(
        folder / _BASE_RECORD,
        {"format_version": _FORMAT_VERSION, **record, "quantize_base": setting_of(lora_spec.base_format)},
    )


class AdaptedWeights:
    """Every tensor of a model under LoRA: the base's, in their weight format, and a new or stored adapter's."""

    def __init__(self, base: ModelSource, lora_spec: LoRASpec, adapter: StoredAdapter | None, seed: int = 0) -> None:
        self._base, self._lora_spec, self._adapter, self._seed = base, lora_spec, adapter, seed

    @property
    def read(self) -> Reader:
        """Reads the base's tensors and the adapter's, apart."""
        return Reader(self._read, self._seed_for_loading)

    @property
    def merged(self) -> Reader:
        """Reads the base's tensors with the adapter merged in, in fp32."""
        return Reader(self._merged, self._seed_for_merging)

    def _seed_for_loading(self, name: str, dtype: torch.dtype) -> int | None:
        return self._base.read.rounding_seed(name, dtype) if name in self._base.shapes else None

    def _seed_for_merging(self, name: str, dtype: torch.dtype) -> int | None:
        assert self._adapter is not None
        base, module, stored = self._base, PEFT_PREFIX + name.removesuffix(".weight"), self._adapter.tensors.shapes
        if f"{module}.lora_A.weight" not in stored and f"{module}.{TRAINED_ROWS}" not in stored:
            return self._seed_for_loading(name, dtype)
        is_exact = self._lora_spec.base_format.is_exact
        if not is_exact or not base.is_stored_wider(name, dtype) or base.lies_near_values_of(dtype):
            return base.rounding_seed(self._adapter.seed)
        return None

    def _read(self, name: str, region: Region) -> Tensor:
        module, _, kind = name.rpartition(".")
        layer = self._base.linear_layers.get(f"{module}.weight")
        if layer is not None and kind in (stored_tensors := self._lora_spec.base_format.empty(layer.weight)):
            return self._encoded(f"{module}.weight", kind, stored_tensors[kind].shape[1], region)
        if name.endswith(TRAINED_ROWS):
            return self._rows(name.removeprefix(PEFT_PREFIX).removesuffix(f".{TRAINED_ROWS}"))[region]
        stored = PEFT_PREFIX + name if name in self._base.architecture.head.stored_names else name
        if self._adapter and stored in self._adapter.tensors.shapes:
            return self._adapter.tensors.read(stored, region)
        return self._new(name)[region] if name.startswith(PEFT_PREFIX) else self._base.read(name, region)

    def _merged(self, name: str, region: Region) -> Tensor:
        assert self._adapter is not None
        module, rows = name.removesuffix(".weight"), region[:1]
        is_trained_whole = name in self._base.architecture.head.stored_names
        weight = self.read(name, rows).float() if is_trained_whole else self._frozen(name, rows)
        is_adapted = f"{PEFT_PREFIX}{module}.lora_A.weight" in self._adapter.tensors.shapes
        if is_adapted and isinstance(layer := self._base.linear_layers.get(name), StackedLinear):
            weight = weight + self._experts_change(module, layer, rows[0] if rows else slice(None))
        elif is_adapted:
            a, b = (
                self.read(f"{PEFT_PREFIX}{module}.lora_{x}.weight", at).float() for x, at in (("A", ()), ("B", rows))
            )
            weight = torch.addmm(weight, b, a, alpha=self._lora_spec.scale)
            if self._lora_spec.dora:
                magnitude = self.read(f"{PEFT_PREFIX}{module}.lora_magnitude_vector", rows).float()
                weight *= (magnitude / weight.norm(dim=1))[:, None]
        if trained := self._adapter.trained_rows(module):
            weight, held = weight.clone(), range(self._base.shapes[name][0])[rows[0] if rows else slice(None)]
            for token in filter(held.__contains__, trained):
                weight[token - held.start] = trained[token]
        return weight[(slice(None), *region[1:])]

    def _experts_change(self, module: str, layer: StackedLinear, rows: slice) -> Tensor:
        """What their adapters add to some rows of the stacked experts."""
        count = layer.projection.experts
        (start, stop, _), height = rows.indices(len(layer.weight)), len(layer.weight) // count
        experts = slice(start // height, -(-stop // height))
        a, b = (self.read(f"{PEFT_PREFIX}{module}.lora_{x}.weight").float() for x in "AB")
        change = b.unflatten(1, (-1, count)).permute(2, 0, 1)[experts] @ a.unflatten(0, (count, -1))[experts]
        change = (change.mT if layer.is_transposed else change).flatten(0, 1)
        return change[start - experts.start * height : stop - experts.start * height] * self._lora_spec.scale

    def _frozen(self, name: str, rows: Region) -> Tensor:
        """Reads rows of a base tensor in fp32, as the adapter sees them."""
        weight = self._base.read(name, rows)
        return self._lora_spec.base_format.round_trip(weight) if name in self._base.linear_layers else weight.float()

    def _encoded(self, name: str, kind: str, width: int, region: Region) -> Tensor:
        """Encodes a region of the stored tensor `kind`, which has `width` columns, from the base's weight `name`."""
        weight_format, columns = self._lora_spec.base_format, self._base.shapes[name][1]
        bounds = [span.indices(width) for span in region[1:]]
        spans = [slice(start * columns // width, stop * columns // width) for start, stop, _ in bounds]
        weight = self._base.read(name, (*region[:1], *spans))
        return weight_format.encode(kind, weight, weight_format.block_size(columns))

    def _rows(self, table: str) -> Tensor:
        stored = self._adapter.trained_rows(table) if self._adapter else {}
        for token in set(self._lora_spec.tokens) - stored.keys():
            stored[token] = self._base.read(f"{table}.weight", (slice(token, token + 1),))[0]
        return torch.stack([stored[token].float() for token in self._lora_spec.tokens])

    def _new(self, name: str) -> Tensor:
        """Returns the starting value of a new adapter's tensor: A as PEFT draws it, and the rest so as to change
        nothing.
        """
        module, _, kind = name.removeprefix(PEFT_PREFIX).partition(".lora_")
        a, b = _adapter_shapes(self._base, module, self._lora_spec.rank)
        if kind == "A.weight":
            generator = torch.Generator().manual_seed(derive_seed(self._seed, name))
            bound = a[1] ** -0.5
            return torch.empty(a).uniform_(-bound, bound, generator=generator)
        if kind == "B.weight":
            return torch.zeros(b)
        return self._frozen(f"{module}.weight", ()).norm(dim=1)
