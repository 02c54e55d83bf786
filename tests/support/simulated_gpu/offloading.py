"""Counts a run that offloads a full-size model, on a host that cannot hold one."""

from unittest import mock

import torch

from tests.support.simulated_gpu.counting import count_run
from torchtune_neuron.backends import CUDA
from torchtune_neuron.optim.adamw import AdamW
from torchtune_neuron.parallel.offload import placement
from torchtune_neuron.utils.pinned import pinned_bytes, slab_layout


def count_offloaded_run(arguments):
    """Returns the counts of `count_run`, and the bytes that the model and its optimizer would take on the host."""
    on_host = []

    def pinned_like(tensors):
        on_host.extend(map(pinned_bytes, slab_layout([tensor.nbytes for tensor in tensors])[0]))
        return [_one_element(tensor, tensor.dtype) for tensor in tensors], 0

    def zeros_like(self, name, parameter, dtype):
        on_host.append(parameter.numel() * dtype.itemsize)
        return _one_element(parameter, dtype)

    with (
        mock.patch.object(placement, "pinned_like", pinned_like),
        mock.patch.object(placement.OffloadPlacement, "zeros_like", zeros_like),
        mock.patch.object(CUDA, "norms", lambda backend, tensors: torch.ones(1)),
        mock.patch.object(AdamW, "update"),
    ):
        return count_run([*arguments, "parallel.cpu_offload=true", "hardware.host_memory_gib=1000"]), sum(on_host)


def copied_bytes(step):
    """Returns the bytes that a step copies between the host and the GPU, in both directions."""
    copies = (call.inputs for call in step.calls if call.name == "aten::copy_")
    return sum(max(target.bytes, source.bytes) for target, source in copies if target.is_on_gpu != source.is_on_gpu)


def _one_element(like, dtype):
    return torch.zeros((), dtype=dtype, device="cpu").expand(like.shape)
