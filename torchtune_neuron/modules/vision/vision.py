"""A tower with its projector, which together turn a forest's images into features for its slots."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchtune_neuron.forest.media import Media
from torchtune_neuron.images.image import Image
from torchtune_neuron.modules.vision.layers import VisionLinear
from torchtune_neuron.modules.vision.patches import joined
from torchtune_neuron.modules.vision.projector import Projector
from torchtune_neuron.modules.vision.tower import Tower
from torchtune_neuron.modules.vision_specs import PATCHES_AT_ONCE, VisionSpec


class Features(NamedTuple):
    """What a forest's images put into its slots."""

    slots: Tensor  # [features] indices into b x n
    levels: Sequence[Tensor]  # each [features, hidden]: the embeddings, and what DeepStack adds after each layer

    def embedded_in(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_copy(0, self.slots, self.levels[0].to(x.dtype)).view_as(x)

    def added_to(self, x: Tensor, layer: int) -> Tensor:
        """Adds DeepStack's features, if it has any for this layer, to the layer's output."""
        if layer + 1 >= len(self.levels):
            return x
        return x.flatten(0, 1).index_add(0, self.slots, self.levels[layer + 1].to(x.dtype)).view_as(x)


class Vision(nn.Module):
    def __init__(self, spec: VisionSpec) -> None:
        super().__init__()
        self.spec, self.tower, self.projector = spec, Tower(spec.tower), Projector(spec)

    def without_placeholders(self, tokens: Tensor, media: Media) -> Tensor:
        """Gives the images' slots a token that every table has a row for."""
        return tokens.flatten().index_fill(0, media.slots, self.spec.slot_token or 0).view_as(tokens)

    def forward(self, media: Media | None, dtype: torch.dtype) -> Features | None:
        """Returns the features of a forest's images.

        In a training pass without images, the trained weights still get gradients, of zero. So every rank has the same
        gradients to sum, and the optimizer treats a weight alike whichever pass an image is in.
        """
        if media:
            features = self.features(media.images, dtype).index_select(0, media.rows)
            return Features(media.slots, features.split(self.spec.projector.width, 1))
        if not (torch.is_grad_enabled() and _is_trained(self)):
            return None
        features = self.projector(self._blank_cell(dtype))[:0]
        return Features(features.new_zeros(0, dtype=torch.int64), features.split(self.spec.projector.width, 1))

    def features(self, images: Sequence[Image], dtype: torch.dtype) -> Tensor:
        """Returns the projector's output for each token of each image, [tokens, `feature_width`]."""
        return self.projector(self.encode(images, dtype))

    def encode(self, images: Sequence[Image], dtype: torch.dtype) -> Tensor:
        """Returns the tower's output for each token of each image, [tokens, `output_width`]."""
        if torch.is_grad_enabled() and _is_trained(self.tower):
            return self.tower([tile for image in images for tile in image.pixels()], dtype)
        # One image at a time, so that how its output is rounded does not depend on the others.
        return joined([self.tower(tiles, dtype) for image in images for tiles in self._batches(image.pixels())])

    def adaptable(self) -> Iterator[tuple[str, VisionLinear]]:
        """Yields the layers that LoRA can adapt, with their paths.

        These are all the linear layers but a tower's first, which transformers may hold as a convolution.
        """
        for path, layer in self.named_modules():
            if isinstance(layer, VisionLinear) and not (layer is self.tower.patch_proj and self.tower.layers):
                yield path, layer

    def _batches(self, tiles: Iterable[Tensor]) -> Iterator[list[Tensor]]:
        batch: list[Tensor] = []
        patches = 0
        for tile in tiles:
            count = self.spec.tower.patches((tile.shape[1], tile.shape[2]))
            if batch and patches + count > PATCHES_AT_ONCE:
                yield batch
                batch, patches = [], 0
            batch.append(tile)
            patches += count
        yield batch

    def _blank_cell(self, dtype: torch.dtype) -> Tensor:
        if not _is_trained(self.tower):
            return torch.zeros(1, self.spec.output_width, dtype=dtype, device=self.tower.device)
        side = self.spec.tower.patch * self.spec.tower.merge
        return self.tower([torch.zeros(3, side, side, device="cpu")], dtype)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
