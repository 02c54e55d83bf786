"""Expert parallelism: each rank has some of a layer's experts, and tokens are sent to them and back."""

import re
from functools import partial

import torch
from torch import Tensor

from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.experts.routed import Collect, Experts, Spread, sorted_by_expert
from torchtune_neuron.modules.experts.stacked import StackedLoRA
from torchtune_neuron.parallel.collectives import AllToAll, MeshGroup
from torchtune_neuron.parallel.placement import replace_parameter

_EXPERT_WEIGHT = re.compile(
    r"\.routed\.experts\.\w+\.\w+$"
)  # an adapter's parameters are nested deeper, so they do not match


def is_sharded_by_expert(name: str) -> bool:
    """Whether a parameter is sharded by expert. LoRA's are not, because PEFT interleaves the experts in its B."""
    return bool(_EXPERT_WEIGHT.search(name))


def apply_expert_parallel(model: TransformerDecoder, group: MeshGroup) -> None:
    for name, parameter in list(model.named_parameters()):
        if is_sharded_by_expert(name):
            replace_parameter(model, name, parameter.detach().chunk(group.size)[group.rank].clone())
    for module in model.modules():
        if isinstance(module, Experts):
            module.count //= group.size
            # The number of tokens that arrive depends on the data, so this cannot be compiled.
            module.forward = torch.compiler.disable(partial(_exchanged, module, group))  # type: ignore[method-assign]
            for adapter in (child for child in module.modules() if isinstance(child, StackedLoRA)):
                adapter.held = slice(group.rank * module.count, (group.rank + 1) * module.count)


def _row_counts(choices: Tensor, ends: Tensor, group: MeshGroup) -> tuple[list[int], list[int], Tensor]:
    """Returns how many rows to send to each rank and to receive from it, and the expert of each received row.

    This waits for the device.
    """
    counts = ends.diff(prepend=ends.new_zeros(1)).long()
    arriving = group.all_to_all(counts)  # ordered by rank, and then by this rank's experts
    sent, received = torch.stack([counts, arriving]).view(2, group.size, -1).sum(2).tolist()
    own = torch.arange(len(ends) // group.size, device=choices.device).repeat(group.size)
    return sent, received, own.repeat_interleave(arriving, output_size=sum(received))


def _exchanged(experts: Experts, group: MeshGroup, x: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
    _, order, ends, places = sorted_by_expert(choices, experts.count * group.size)
    slots, (sent, received, chosen) = order // choices.shape[1], _row_counts(choices, ends, group)
    rows = AllToAll.apply(Spread.apply(x, slots, places), group, sent, received)
    gates = AllToAll.apply(weights.flatten()[order], group, sent, received)
    if not sum(received):  # the experts still need a gradient, to reduce with the other ranks'
        rows, gates, chosen = (
            torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])]) for tensor in (rows, gates, chosen)
        )
    y = Experts.forward(experts, rows, gates[:, None], chosen[:, None])[: sum(received)]
    return Collect.apply(AllToAll.apply(y, group, received, sent), slots, places)
