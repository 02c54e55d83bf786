"""Samples, and the forests that they are merged into for a forward pass."""

from torchtune_neuron.forest.forest import Forest, Targets, build_forest
from torchtune_neuron.forest.sample import PlacedImage, Sample, TokenSequence

__all__ = ["Forest", "PlacedImage", "Sample", "Targets", "TokenSequence", "build_forest"]
