"""Names a prompt's images in a line of a run's records, which never hold an image's bytes."""

from collections.abc import Sequence

from torchtune_neuron.forest.sample import PlacedImage


def image_names(images: Sequence[PlacedImage]) -> dict[str, list[str]]:
    """Returns the line's `images`, or no key if there are none. An image that came as bytes is a file in the cache."""
    return {"images": [str(each.image.source.file()) for each in images]} if images else {}
