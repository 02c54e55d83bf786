"""Loads a GGUF file as any other saved model. Its weights are dequantized, and run by our own decoder."""

from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.checkpoint.reading import Read, Region
from torchtune_neuron.exporting.gguf_families import conversion_for
from torchtune_neuron.exporting.gguf_sidecars import unpacked_sidecars
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.utils.errors import UserError


class GGUFModel(SavedModel):
    def __init__(self, file: Path, base_model: str | None = None) -> None:
        """A file that another tool wrote takes its config and tokenizer from `base_model`."""
        try:
            reader = gguf.GGUFReader(file)
        except OSError as error:
            raise UserError(f"Cannot read {file}: {error.strerror}.") from None
        except (ValueError, IndexError, KeyError) as error:
            raise UserError(f"{file} is damaged, or is not a GGUF file: {error}.") from None
        if not (source := unpacked_sidecars(reader, file) or base_model):
            raise UserError(
                f"{file} does not contain the config and tokenizer that `tune export` now adds. Export it again, or "
                "name the Hugging Face model that it was made from with --base-model."
            )
        super().__init__(str(source), base_model=base_model)
        self.files, self.run = replace(self.files, name=str(file)), {}
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self._conversion = conversion_for(self.base.architecture, self.base.wrapper)

    def own_files(self) -> list[Path]:
        return [Path(self.files.name), *super().own_files()]

    def with_vision(self) -> SavedModel:
        raise UserError(f"Images cannot be used with the GGUF file {self.files.name} here. Use the model's folder.")

    def weights(self, encoding_device: torch.device | str = "cpu") -> Read:
        return self._read

    def _read(self, name: str, region: Region) -> Tensor:
        """Undoes the conversion of one tensor.

        A conversion only moves, scales and shifts elements, so its gradient tells where each came from and its factor.
        """
        with torch.enable_grad():
            zeros = torch.zeros(self.base.shapes[name], requires_grad=True)
            converted = dict(self._conversion.tensors(name, zeros))
        found = [self._values(own, tensor.shape) for own, tensor in converted.items()]
        outputs = list(converted.values())
        if outputs[0] is zeros:
            return found[0][region]
        (factors,) = torch.autograd.grad(outputs, zeros, list(map(torch.ones_like, outputs)), retain_graph=True)
        (values,) = torch.autograd.grad(
            outputs, zeros, [x.sub_(y.detach()) for x, y in zip(found, outputs, strict=True)]
        )
        values = values / factors.square()
        return (values.log1p() if name.endswith("A_log") else values)[region]  # llama.cpp stores -exp(A_log)

    def _values(self, name: str, shape: torch.Size) -> Tensor:
        stored = self._tensors.get(name)
        if stored is None or stored.n_elements != shape.numel():
            fault = "lacks the tensor" if stored is None else "has another size for"
            raise UserError(f"{self.files.name} {fault} {name}, so it does not fit the model's config.")
        try:
            return torch.from_numpy(np.array(gguf.dequantize(stored.data, stored.tensor_type), np.float32)).view(shape)
        except NotImplementedError:
            raise UserError(f"{self.files.name} has {stored.tensor_type.name} weights, which cannot be read.") from None
