"""A worker for `train_on_ranks` that pairs four ranks as Trn2 pairs four chips: the outer two and the inner two."""

import runpy

import numpy as np

from torchtune_neuron.parallel import strategies

if __name__ == "__main__":
    strategies.rank_table = lambda mesh, topology: np.array([0, 3, 1, 2]).reshape(1, 1, 2, 1, 2)
    runpy.run_module("tests.support.worker", run_name="__main__")
