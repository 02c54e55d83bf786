"""Makes the offloading copies finish as late as CUDA allows. On the simulated GPU they would finish at once."""

from contextlib import contextmanager
from unittest import mock

import torch

from torchtune_neuron.parallel.offload import fetching
from torchtune_neuron.parallel.offload.copy_stream import CopyStream


class _LateStream:
    """A copy's target holds garbage until the GPU waits for it, or on the host, until the host does."""

    def __init__(self):
        self._queued, self._unseen_by_host = [], {}

    @contextmanager
    def stream(self, stream):
        def copy(target, source, non_blocking):
            self._queued.append((target, source))
            if target.is_cuda:
                _spoil(target)

        with mock.patch.object(torch.Tensor, "copy_", copy):
            yield

    def current_stream(self, device):
        return mock.Mock(wait_stream=lambda stream: self._run())

    def wait_stream(self, stream): ...

    def synchronize(self):
        self._run()
        for target, values in self._unseen_by_host.values():
            target.copy_(values)
        self._unseen_by_host = {}

    def _run(self):
        for target, source in self._queued:
            if target.is_cuda:
                target.copy_(self._unseen_by_host.get(source.data_ptr(), (None, source))[1])
            else:
                self._unseen_by_host[target.data_ptr()] = target, source.cpu()
                _spoil(target)
        self._queued = []


def _spoil(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 1)


class _LateCopyStream(CopyStream):
    def __init__(self, device):
        super().__init__(device)
        self._runtime = self._stream = _LateStream()


def late_copies():
    return mock.patch.object(fetching, "CopyStream", _LateCopyStream)
