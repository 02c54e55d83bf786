"""Remembers the features of the latest images, so that the tower runs once for an image that several passes show."""

from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakMethod

import torch
from torch import Tensor

from torchtune_neuron.images import Image
from torchtune_neuron.modules.vision.vision import Vision
from torchtune_neuron.utils.transfers import to_device

MOST_BYTES = 1 << 28  # in the host's memory


class RecentFeatures:
    """Stands in for `vision.features`, in a model whose weights never change."""

    def __init__(self, vision: Vision) -> None:
        self._compute = WeakMethod(vision.features)  # a cycle would delay the freeing of the weights
        self._device = vision.tower.device
        self._kept: OrderedDict[tuple[str, torch.dtype], Tensor] = OrderedDict()  # the most recently used is last
        self._bytes = 0

    def __call__(self, images: Sequence[Image], dtype: torch.dtype) -> Tensor:
        return torch.cat([self._features(image, dtype) for image in images])

    def _features(self, image: Image, dtype: torch.dtype) -> Tensor:
        if (name := (image.key, dtype)) in self._kept:
            self._kept.move_to_end(name)
            return to_device(self._kept[name], self._device)
        compute = self._compute()
        assert compute is not None
        features = compute([image], dtype)
        self._kept[name] = features.cpu()
        self._bytes += features.nbytes
        while self._bytes > MOST_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return features
