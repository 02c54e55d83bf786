"""Opens a model by whatever name a user gives: a GGUF file, a folder or a Hub id."""

from pathlib import Path

from torchtune_neuron.generation.loading import SavedModel


def open_model(name: str, base_model: str | None = None) -> SavedModel:
    if name.lower().endswith(".gguf") and not (file := Path(name).expanduser()).is_dir():
        from torchtune_neuron.exporting.gguf_reading import GGUFModel  # only such a file needs the gguf package

        return GGUFModel(file, base_model)
    return SavedModel(name, base_model=base_model)
