from concurrent.futures import ThreadPoolExecutor

import torch

from torchtune_neuron.utils.compiling import compiled


def test_many_shapes_are_compiled_in_any_thread():
    programs = []
    double = compiled(lambda x: x * 2, backend=lambda graph, inputs: programs.append(graph) or graph, dynamic=False)
    with ThreadPoolExecutor(1) as other_thread:
        list(other_thread.map(double, [torch.ones(size) for size in range(2, 14)]))
    assert len(programs) == 12
