"""The placement for one GPU whose weights, gradients and optimizer state stay on the host.

FSDP2 can offload too, but over a single device it copies a block only when that block is needed, so nothing overlaps.
"""

from typing import Any

from torch import Tensor, nn

from torchtune_neuron.backends import Backend
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.mesh import MeshShape
from torchtune_neuron.parallel.offload.fetching import Fetcher
from torchtune_neuron.parallel.placement import Placement, replace_parameter
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.pinned import pinned_like


class OffloadPlacement(Placement):
    def __init__(self, backend: Backend, mesh: MeshShape) -> None:
        super().__init__(backend, mesh)
        self._fetchers: dict[nn.Module, Fetcher] = {}  # of the trained model, and of any frozen ones

    def place(self, model: TransformerDecoder) -> None:
        parameters = dict(model.named_parameters())
        trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        tensors, unpinned = pinned_like([*parameters.values(), *(parameters[name] for name in trained)])
        if unpinned:
            log.warning(
                f"The system refused to pin {unpinned / 2**30:,.1f} GiB of host memory. Training is slower, because "
                "the GPU cannot compute while it copies from or to that memory."
            )
        for name, values in zip(parameters, tensors, strict=False):
            replace_parameter(model, name, values)
        buffers = dict(zip(map(model.get_parameter, trained), tensors[len(parameters) :], strict=True))
        self._fetchers[model] = Fetcher(model, buffers, self.backend.device)

    def whole(self, parameter: Tensor, dtype: Any) -> Tensor:
        return parameter.detach().to(self.backend.device).to(dtype)

    def reshard(self, model: TransformerDecoder) -> None:
        if model in self._fetchers:
            self._fetchers[model].release()

    def backward(self, model: TransformerDecoder, loss: Tensor, *, is_last_pass: bool) -> None:
        self._fetchers[model].backward(loss)

    def abandon_step(self, model: TransformerDecoder) -> bool:
        self._fetchers[model].abandon()
        return True

    def reduce_gradients(self, model: TransformerDecoder) -> None:
        self.reshard(model)  # a forward after the last backward has left copies that the update makes stale
