"""Reads and writes Hugging Face model folders. On disk, every tensor has its Hugging Face name and shape.

Families store the same tensor in several ways, so `models/names.py` gives each tensor one "canonical" name. A `Region`
is a tuple of slices that selects part of a tensor, so that a process can read or write only its own shard.
"""
