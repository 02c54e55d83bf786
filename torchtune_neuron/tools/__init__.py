"""The Python functions and environments that a model may call: their schemas, and the threads that run them."""

from torchtune_neuron.tools.schemas import schema_of

__all__ = ["schema_of"]
