"""Image files, and each model family's rules for their size, their pixels and the tokens that stand for them."""

from torchtune_neuron.images.decoding import BadImage
from torchtune_neuron.images.image import Image
from torchtune_neuron.images.loading import load_image_processor
from torchtune_neuron.images.processor import ImageProcessor
from torchtune_neuron.images.source import ImageSource

__all__ = ["BadImage", "Image", "ImageProcessor", "ImageSource", "load_image_processor"]
