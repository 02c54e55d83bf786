"""From rows to samples, and from samples to steps. Recipes import the forest's types from here."""

from torchtune_neuron.forest import Forest, Sample, Targets, TokenSequence, build_forest

__all__ = ["Forest", "Sample", "Targets", "TokenSequence", "build_forest"]
