"""Turns dataset rows into samples, and samples into batches. Recipes import the sample and forest types from here."""

from torchtune_neuron.forest import Forest, Sample, Targets, TokenSequence, build_forest

__all__ = ["Forest", "Sample", "Targets", "TokenSequence", "build_forest"]
