"""A model on its devices, with its optimizer. This package knows nothing of datasets, output folders or schedules."""

from torchtune_neuron.engine.engine import Engine

__all__ = ["Engine"]
