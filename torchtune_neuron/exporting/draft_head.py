"""A base model's multi-token prediction (MTP) head, which llama.cpp can use to draft tokens.

Training leaves the head as it was. The model checks every drafted token, so a stale head costs only speed.
"""

import re

import torch
from torch import Tensor

from torchtune_neuron.checkpoint.reading import Region
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.models.names import canonical_place

# In a GGUF file, the head is one more layer, which has these tensors besides the usual ones.
OWN_TENSORS = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}
_STORED = re.compile(r"(?:model\.)?mtp\.(.+)")


class DraftHead:
    """Gives the head's tensors the canonical names of a layer after the model's last."""

    def __init__(self, base: ModelSource) -> None:
        self._base, prefix = base, f"model.layers.{base.architecture.num_layers}."
        entries = base.stored.entries if base.stored else {}
        inner = {found[1]: name for name in entries if (found := _STORED.fullmatch(name))}
        is_one_layer = inner.keys() >= OWN_TENSORS.keys() and not any(name.startswith("layers.1.") for name in inner)
        parts: dict[str, dict[tuple[int, ...], str]] = {}
        for name, stored in inner.items() if is_one_layer else ():
            if name in OWN_TENSORS:
                parts[prefix + OWN_TENSORS[name]] = {(): stored}
            elif name.startswith("layers.0.") and (place := canonical_place(prefix + name.removeprefix("layers.0."))):
                parts.setdefault(place[0], {})[place[1]] = stored
        self._sources = {name: [found[position] for position in sorted(found)] for name, found in parts.items()}
        self.shapes = {
            name: tuple(_joined([torch.empty(entries[each].shape, device="meta") for each in sources]).shape)
            for name, sources in self._sources.items()
        }

    def read(self, name: str, region: Region = ()) -> Tensor:
        assert self._base.stored is not None
        return _joined(list(map(self._base.stored.read_stored, self._sources[name])))[region]


def _joined(parts: list[Tensor]) -> Tensor:
    """Experts are one tall matrix, however they are stored."""
    return torch.cat([part.flatten(0, -2) if part.dim() > 2 else part for part in parts])
