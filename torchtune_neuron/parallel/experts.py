"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them and back."""

import re
from functools import partial

import torch
from torch import Tensor

from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.experts.routed import Collect, Experts, Spread, sorted_by_expert
from torchtune_neuron.modules.experts.stacked import StackedLoRA
from torchtune_neuron.parallel.collectives import AllToAll, MeshGroup
from torchtune_neuron.parallel.placement import replace_parameter

_DEALT = re.compile(r"\.routed\.experts\.\w+\.\w+$")  # an adapter's parameters lie deeper, and do not match


def is_dealt(name: str) -> bool:
    """Whether a parameter's rows are dealt out by expert. An adapter's are not: PEFT interleaves those of its B."""
    return bool(_DEALT.search(name))


def apply_expert_parallel(model: TransformerDecoder, group: MeshGroup) -> None:
    for name, parameter in list(model.named_parameters()):
        if is_dealt(name):
            replace_parameter(model, name, parameter.detach().chunk(group.size)[group.rank].clone())
    for module in model.modules():
        if isinstance(module, Experts):
            module.count //= group.size
            # How many rows arrive is known only from the data.
            module.forward = torch.compiler.disable(partial(_exchanged, module, group))  # type: ignore[method-assign]
            for adapter in (each for each in module.modules() if isinstance(each, StackedLoRA)):
                adapter.held = slice(group.rank * module.count, (group.rank + 1) * module.count)


def _row_counts(choices: Tensor, ends: Tensor, group: MeshGroup) -> tuple[list[int], list[int], Tensor]:
    """The rows to send to each rank and to receive from it, and each received row's expert. It waits for the device."""
    counts = ends.diff(prepend=ends.new_zeros(1)).long()
    arriving = group.all_to_all(counts)  # by rank, and then by this one's experts
    sent, received = torch.stack([counts, arriving]).view(2, group.size, -1).sum(2).tolist()
    own = torch.arange(len(ends) // group.size, device=choices.device).repeat(group.size)
    return sent, received, own.repeat_interleave(arriving, output_size=sum(received))


def _exchanged(experts: Experts, group: MeshGroup, x: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
    _, order, ends, places = sorted_by_expert(choices, experts.count * group.size)
    slots, (sent, received, chosen) = order // choices.shape[1], _row_counts(choices, ends, group)
    rows = AllToAll.apply(Spread.apply(x, slots, places), group, sent, received)
    shares = AllToAll.apply(weights.flatten()[order], group, sent, received)
    if not sum(received):  # its weights still need a gradient, to be reduced with the other ranks'
        rows, shares, chosen = (
            torch.cat([each, each.new_zeros(1, *each.shape[1:])]) for each in (rows, shares, chosen)
        )
    y = Experts.forward(experts, rows, shares[:, None], chosen[:, None])[: sum(received)]
    return Collect.apply(AllToAll.apply(y, group, received, sent), slots, places)
