"""Finds the reference model of a DPO run, with the weights that the run compared its own with."""

from collections.abc import Iterator
from typing import Any

from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, StoredAdapter
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config.method_configs import DPOSection
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.training.storage.inputs import weights_digest
from torchtune_neuron.training.storage.result import Result
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.hub import ModelFiles


def reference_of(model: SavedModel) -> SavedModel | None:
    """Returns None for a model that was not trained against a reference, and with a warning if that is gone."""
    dpo = _section(model, "dpo")
    if not (dpo and DPOSection(loss=dpo.get("loss", DPOSection.loss)).has_reference):
        return None
    try:
        name, adapter = dpo.get("reference") or _section(model, "lora").get("init_from"), _adapter_of_run(model)
        if model.run.get("qat") and not adapter:
            raise UserError("The run rounded its reference's weights as it went, and they were not saved.")
        if not (reference := model.related(str(name)) if name else model.origin()):
            raise UserError("The run does not record it.")
        key = "dpo.reference" if dpo.get("reference") else "lora.init_from" if name else "model"
        require_unchanged(reference, model, key)
        if adapter and not reference.adapter:
            reference.frozen_as = adapter.lora_spec
        return reference
    except TuneError as error:
        log.warning(
            f"The reference model of {model.files.name} is not available, so pairs are compared by likelihood. If the "
            f"base model has moved, add --base-model. {error}"
        )
        return None


def require_unchanged(reference: SavedModel, model: SavedModel, key: str) -> None:
    """Compares `reference` with the digest that `model`'s run recorded under `key`. The first release recorded none."""
    result = Result.of(RunFolder(model.files.folder.parent))
    if result and key in result.inputs and result.inputs[key] not in _digests(reference):
        raise UserError(f"{reference.files.name} does not have the weights that the run used.")


def _digests(model: SavedModel) -> Iterator[str]:
    """Yields the digests that a run may have recorded for a model. That of a run on images covers the tower too."""
    yield weights_digest(model.adapter.tensors if model.adapter else model.base.stored)
    if not model.adapter and model.base.has_vision:
        yield weights_digest(model.base.with_vision().stored)


def _section(model: SavedModel, name: str) -> dict[str, Any]:
    return section if isinstance(section := model.run.get(name), dict) else {}


def _adapter_of_run(model: SavedModel) -> StoredAdapter | None:
    folder = RunFolder(model.files.folder.parent).adapter
    if model.adapter or not (folder / ADAPTER_CONFIG).is_file():
        return model.adapter
    return StoredAdapter(ModelFiles.find(str(folder)))
