"""Runs a frozen vision tower once for each image, and afterwards reads its output from the disk."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from torchtune_neuron.engine.tensor_cache import TensorCache
from torchtune_neuron.images import Image
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.placement import frozen_vision
from torchtune_neuron.utils.transfers import to_device
from torchtune_neuron.utils.version import __version__

_Encode = Callable[[Sequence[Image], torch.dtype], Tensor]


def keep_frozen_outputs(model: TransformerDecoder, cache: TensorCache) -> None:
    """Makes a model keep the output of its frozen tower, or that of its projector if that is frozen too.

    Call it again whenever the model has loaded other weights.
    """
    if not (vision := model.vision) or not (frozen := frozen_vision(model)):
        return
    spec = vision.spec
    method, width = ("features", spec.feature_width) if frozen is vision else ("encode", spec.output_width)
    compute = getattr(type(vision), method).__get__(vision)
    setattr(vision, method, _Kept(compute, frozen, width, f"{__version__} {method} {spec}", cache))


class _Kept:
    """Stands in for `compute`, which returns a row of `width` numbers for each token of each image."""

    def __init__(self, compute: _Encode, frozen: nn.Module, width: int, settings: str, cache: TensorCache) -> None:
        self._compute, self._frozen, self._width, self._settings, self._cache = compute, frozen, width, settings, cache

    def __call__(self, images: Sequence[Image], dtype: torch.dtype) -> Tensor:
        weights = list(self._frozen.parameters())
        if any(weight.requires_grad for weight in weights):  # a recipe has unfrozen it
            return self._compute(images, dtype)
        device, counts = weights[0].device, [image.tokens for image in images]
        joined = torch.empty(sum(counts), self._width, dtype=dtype, device=device)
        for image, rows in zip(images, joined.split(counts), strict=True):
            name = hashlib.sha256(f"{self._digest} {image.key} {dtype} {device.type}".encode()).hexdigest()[:32]
            if (stored := self._cache.get(name, rows.shape, dtype)) is not None:
                rows.copy_(to_device(stored, device))
            else:
                self._cache.put(name, rows.copy_(self._compute([image], dtype)))
        return joined

    @cached_property
    def _digest(self) -> str:
        """Hashes every byte of the weights as they are on the device, whichever files they came from."""
        digest = hashlib.sha256(self._settings.encode())
        for name, weight in self._frozen.named_parameters():
            digest.update(f"{name} {weight.dtype}".encode())
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()
