"""nki-library's flash attention, as operators of the `neuron` device.

Options are passed by name, because their order changes between releases.
"""

import torch_neuronx
from nkilib.core.attention.attention_bwd import attention_bwd
from nkilib.core.attention.attention_cte import attention_cte
from torch import Tensor
from torch_neuronx.utils import get_logical_neuron_cores

from torchtune_neuron.modules.attention.runs import FlashKernels

_FORWARD, _BACKWARD = torch_neuronx.wrap_nki(attention_cte), torch_neuronx.wrap_nki(attention_bwd)
_GRID = (int(get_logical_neuron_cores()),)


@torch_neuronx.nki_op("torchtune_neuron::flash_forward", mutates_args={})
def _forward(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, end: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    layout = {"tp_q": True, "tp_k": True, "cache_softmax": True}
    return tuple(_FORWARD[_GRID](q, k, v, scale=1.0, causal_mask=causal, bound_min=first, bound_max=end, **layout))


@torch_neuronx.nki_op("torchtune_neuron::flash_backward", mutates_args={})
def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor, first: Tensor, end: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    options = {"use_causal_mask": causal, "mixed_precision": True, "softmax_scale": 1.0}
    return tuple(_BACKWARD[_GRID](q, k, v, out, grad, lse, bound_min=first, bound_max=end, **options))


KERNELS = FlashKernels(_forward, _backward)
