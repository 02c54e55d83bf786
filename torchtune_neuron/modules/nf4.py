"""NF4's functions, until their callers ask the weight format."""

from torchtune_neuron.modules.formats.nf4 import LEVELS, NF4, codes_of, dequantize, scales_of

__all__ = ["LEVELS", "block_size", "codes_of", "dequantize", "scales_of"]

block_size = NF4().block_size
