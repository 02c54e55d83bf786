"""The models that are scored side by side: their headings, their base model, and whose columns each one reads."""

import json
from dataclasses import dataclass
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config.schema import as_list
from torchtune_neuron.evaluation.comparison import short_names
from torchtune_neuron.evaluation.reference import require_unchanged
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import TuneError, UserError

_MODEL_FILES = ("config.json", "adapter_config.json")
_MAPPINGS = ("columns", "format")


@dataclass(frozen=True)
class Lineup:
    finetuned: dict[str, SavedModel]  # by their headings in the report
    base: SavedModel | None = None

    @classmethod
    def of(cls, names: list[str], models: list[SavedModel], base: SavedModel | None, *, has_base: bool) -> "Lineup":
        """`base` is the model to compare with. By default, it is the one that the models started from."""
        base = (base or _common_origin(models)) if has_base else None
        headings = short_names(names) if len(names) > 1 else ["finetuned" if base else "model"]
        return cls({"./base" if x == "base" else x: model for x, model in zip(headings, models, strict=True)}, base)

    @property
    def models(self) -> dict[str, SavedModel]:
        return ({"base": self.base} if self.base else {}) | self.finetuned

    def readers(self, dataset: Any) -> dict[str, SavedModel]:
        """Returns, for each model, the model whose dataset options are used to read `dataset`, as a config gives it.

        All models must get the same columns, or their scores would not be comparable. Each keeps its own prompt format,
        such as its system prompt.
        """
        readers = self.finetuned if _gives_a_mapping(dataset) else _with_one_mapping(self.finetuned)
        return {name: readers.get(name, next(iter(readers.values()))) for name in self.models}


def names_a_model(word: str) -> bool:
    """Returns whether `word` is a GGUF file, or the folder of a run, a model or an adapter."""
    if word.lower().endswith(".gguf") and "=" not in word:
        return True
    folder = Path(expanduser(word))  # which may be too long to be a path, as `isfile` allows
    return any(map(isfile, (RunFolder(folder).settings_file, *(folder / mark for mark in _MODEL_FILES))))


def mapping_of(model: SavedModel) -> str:
    """Returns the column mapping of a model's run as overrides. It is empty if columns were recognized by name."""
    given = {name: {k: v for k, v in model.dataset_options.get(name, {}).items() if v} for name in _MAPPINGS}
    return " ".join(f"dataset.{k}={json.dumps(v, sort_keys=True, ensure_ascii=False)}" for k, v in given.items() if v)


def _common_origin(models: list[SavedModel]) -> SavedModel | None:
    """Returns the model that they all started from, directly or through one another, as the stages of a chain do."""
    own = {model.files.folder.resolve() for model in models}
    try:
        origins = [(model.origin(), model) for model in models]
        firsts = [(root, model) for root, model in origins if not (root and root.files.folder.resolve() in own)]
        if len({root and root.files.folder.resolve() for root, _ in firsts}) != 1:
            return None
        for root, model in firsts:
            if root:  # an earlier stage may have been trained further since
                require_unchanged(root, model, "model")
        return firsts[0][0]
    except TuneError as error:
        log.warning(f"The base model is left out. Name it with --base to include it. {error}")
        return None


def _gives_a_mapping(dataset: Any) -> bool:
    """An empty value only ignores a column, so it does not count as a mapping."""
    mappings = (section.get(name) for section in as_list(dataset) if isinstance(section, dict) for name in _MAPPINGS)
    return any(any(mapping.values()) if isinstance(mapping, dict) else mapping for mapping in mappings)


def _with_one_mapping(models: dict[str, SavedModel]) -> dict[str, SavedModel]:
    if len(set(map(mapping_of, models.values()))) == 1:
        return models
    mapped = {name: model for name, model in models.items() if mapping_of(model)}
    owner, reader = next(iter(mapped.items()))
    for name, model in models.items():
        can_borrow = name not in mapped and _prompt_options(model) == _prompt_options(reader)
        if not can_borrow and mapping_of(model) != mapping_of(reader):
            raise UserError(
                f"{owner} and {name} were trained on rows that were built in different ways ({mapping_of(reader)}, and "
                f"{mapping_of(model) or 'no mapping'}), so they would be scored on different text. Give one "
                "dataset.columns or dataset.format for both, or score each alone."
            )
    return {name: mapped.get(name, reader) for name in models}


def _prompt_options(model: SavedModel) -> dict[str, Any]:
    return {key: value for key, value in model.dataset_options.items() if key not in _MAPPINGS and value != "plain"}
