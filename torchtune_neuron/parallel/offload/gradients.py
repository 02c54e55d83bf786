"""Sends gradients from the GPU to pinned buffers on the host, while backward continues."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchtune_neuron.parallel.offload.copy_stream import CopyStream
from torchtune_neuron.utils.pinned import pinned_like


class HostGradients:
    """Accumulates the gradients of a model's host parameters.

    If the host already has a gradient from an earlier pass, that one is copied to the GPU and added there. The host
    then never has to wait or compute during backward, and the sum is rounded as it is without offloading.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], buffers: dict[nn.Parameter, Tensor], copies: CopyStream
    ) -> None:
        self._parameters, self._buffers, self._copies = parameters, buffers, copies
        self._is_open = False
        self._filled: set[nn.Parameter] = set()  # their buffers contain a gradient, or will when the copies end
        self._computed: dict[nn.Parameter, Tensor] = {}
        self._adding: dict[nn.Parameter, tuple[Tensor, Tensor]] = {}  # a new gradient, and the arriving earlier one

    def open(self) -> None:
        """Takes over each parameter's `grad`, so that nothing else touches a buffer while the GPU writes to it."""
        if self._is_open:
            return
        self._is_open = True
        for parameter in self._parameters:
            if parameter.grad is not None:
                if parameter.grad is not self._buffer(parameter):
                    self._buffer(parameter).copy_(parameter.grad)
                self._filled.add(parameter)
                parameter.grad = None

    def add(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        """Accepts a finished gradient on the GPU."""
        earlier = self._computed.get(parameter)
        self._computed[parameter] = gradient if earlier is None else earlier.add_(gradient)

    def advance(self) -> None:
        """Starts the next copy of each gradient that is on the GPU. The previous copies must have been waited for."""
        copies = [(self._buffer(parameter), new.add_(earlier)) for parameter, (new, earlier) in self._adding.items()]
        self._adding = {}
        for parameter, new in self._computed.items():
            if parameter in self._filled:
                earlier = torch.empty_like(new)
                self._adding[parameter] = new, earlier
                copies.append((earlier, self._buffer(parameter)))
            else:
                self._filled.add(parameter)
                copies.append((self._buffer(parameter), new))
        self._computed = {}
        self._copies.start(copies)

    def close(self) -> None:
        """Sends the remaining gradients, waits for them, and sets each parameter's `grad`."""
        while self._computed or self._adding:
            self._copies.wait()
            self.advance()
        self._copies.synchronize()
        for parameter in self._filled:
            # A loss that reads a parameter on the host, such as a penalty, has left a gradient of its own.
            buffer = self._buffers[parameter]
            parameter.grad = buffer if parameter.grad is None else buffer.add_(parameter.grad)
        self._is_open, self._filled = False, set()

    def discard(self) -> None:
        self._copies.synchronize()
        self._is_open, self._filled, self._computed, self._adding = False, set(), {}, {}

    def _buffer(self, parameter: nn.Parameter) -> Tensor:
        if parameter not in self._buffers:  # it was frozen when the model was placed
            self._buffers[parameter] = pinned_like([parameter])[0][0]
        return self._buffers[parameter]
