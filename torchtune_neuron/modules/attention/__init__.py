"""The attention layer, and the kernels that run it over a forest. Every kernel gives the result of the dense mask."""
