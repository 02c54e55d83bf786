"""An assistant turn of a dataset, with the model's response in its place."""

from typing import NamedTuple

from torchtune_neuron.generation.thinking import Answered


class Turn(NamedTuple):
    sample: int
    number: int  # among its sample's scored turns, from 0
    answered: Answered
