"""Hooks that copy each block's weights to the GPU while the block before it computes, in forward and in backward."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.offload.copy_stream import CopyStream
from torchtune_neuron.parallel.offload.gradients import HostGradients
from torchtune_neuron.utils.errors import UserError


class _Weight(NamedTuple):
    module: nn.Module
    name: str
    on_host: nn.Parameter


class Fetcher:
    """Runs a model whose parameters are on the host. Modules have their GPU copies only while they compute.

    At most two blocks are on the GPU: the one that computes, and the next. Autograd saves a block's copies for
    backward, so they stay the same tensors, and only their storage is freed and refilled. The weights outside the
    blocks are on the GPU from the start of forward to the end of backward. Their copies are new tensors each time,
    because logits that a caller keeps still refer to the output head.
    """

    def __init__(self, model: TransformerDecoder, buffers: dict[nn.Parameter, Tensor], device: torch.device) -> None:
        """`buffers` has a pinned tensor for the gradient of each trained parameter."""
        self._device, self._copies = device, CopyStream(device)
        self._parameters = list(model.parameters())
        self._gradients = HostGradients(self._parameters, buffers, self._copies)
        self._outer, self._blocks = _divided(model)
        self._on_gpu = [[self._without_storage(weight.on_host) for weight in block] for block in self._blocks]
        self._fetched: set[int] = set()  # the blocks whose storage is filled, or is being filled
        self._current: int | None = None  # the block whose modules have their GPU copies
        self._has_outer = self._awaits_backward = self._is_end_queued = False
        model.register_forward_pre_hook(self._before_forward)
        model.register_forward_hook(self._after_forward, always_call=True)
        for index, block in enumerate(model.layers):
            block.register_forward_pre_hook(partial(self._before_block, index))
            block.register_forward_hook(partial(self._after_block, index))

    def backward(self, loss: Tensor) -> None:
        self._gradients.open()
        loss.backward()
        self._end_backward()

    def release(self) -> None:
        """Frees the GPU's copies, and waits until the host may change its weights."""
        self._copies.synchronize()
        self._leave_block()
        self._free(self._fetched)
        if self._has_outer:
            _restore(self._outer)
        self._has_outer = self._awaits_backward = False

    def abandon(self) -> None:
        """Discards whatever an interrupted forward or backward left."""
        self._gradients.discard()
        self.release()
        self._is_end_queued = False

    def _before_forward(self, model: nn.Module, arguments: Any) -> None:
        self._is_end_queued = False
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self._parameters):
            self._awaits_backward = True
        if not self._has_outer:
            copies = [self._new_copy(weight.on_host) for weight in self._outer]
            self._copies.start([(copy, weight.on_host) for copy, weight in zip(copies, self._outer, strict=True)])
            self._copies.wait()
            self._has_outer = True
            _substitute(self._outer, copies)

    def _after_forward(self, model: nn.Module, arguments: Any, output: Any) -> None:
        if not self._awaits_backward:
            self.release()

    def _before_block(self, index: int, block: nn.Module, arguments: Any) -> None:
        turns_back = self._awaits_backward and index == len(self._blocks) - 1
        self._enter_block(index, index - 1 if turns_back else index + 1)

    def _after_block(self, index: int, block: nn.Module, arguments: Any, output: Any) -> None:
        inputs = {id(leaf) for leaf in tree_leaves(arguments)}
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn and id(leaf) not in inputs:
                leaf.register_hook(partial(self._before_block_backward, index))

    def _before_block_backward(self, index: int, gradient: Tensor) -> None:
        # Autograd runs the newest of the nodes that are ready, so it has finished with the later blocks.
        self._note_backward()
        if index != self._current:
            self._enter_block(index, index - 1)

    def _take_gradient(self, on_host: nn.Parameter, on_gpu: Tensor) -> None:
        self._note_backward()
        if on_gpu.grad is not None:
            self._gradients.add(on_host, on_gpu.grad)
            on_gpu.grad = None

    def _note_backward(self) -> None:
        """Makes sure that `_end_backward` runs, even if the caller used `loss.backward()` directly."""
        self._gradients.open()
        if not self._is_end_queued:
            self._is_end_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _end_backward(self) -> None:
        self._is_end_queued = False
        self._gradients.close()
        self.release()

    def _enter_block(self, index: int, upcoming: int) -> None:
        self._leave_block()
        self._copies.wait()
        self._free(self._fetched - {index, upcoming})
        if index not in self._fetched:
            self._fetch(index)
            self._copies.wait()
        self._gradients.advance()
        if 0 <= upcoming < len(self._blocks) and upcoming not in self._fetched:
            self._fetch(upcoming)
        self._current = index
        _substitute(self._blocks[index], self._on_gpu[index])

    def _leave_block(self) -> None:
        if self._current is not None:
            _restore(self._blocks[self._current])
            self._current = None

    def _fetch(self, index: int) -> None:
        self._fetched.add(index)
        copies = [(copy, weight.on_host) for copy, weight in zip(self._on_gpu[index], self._blocks[index], strict=True)]
        for copy, on_host in copies:
            copy.untyped_storage().resize_(on_host.nbytes)
            copy.requires_grad_(on_host.requires_grad)
        self._copies.start(copies)

    def _free(self, blocks: set[int]) -> None:
        """Frees the storage of these blocks. Their copies must have been waited for."""
        self._fetched = self._fetched - blocks
        for index in blocks:
            for copy in self._on_gpu[index]:
                copy.untyped_storage().resize_(0)

    def _new_copy(self, on_host: nn.Parameter) -> nn.Parameter:
        values = torch.empty(on_host.shape, dtype=on_host.dtype, device=self._device)
        copy = nn.Parameter(values, requires_grad=values.is_floating_point())
        if copy.requires_grad:  # a frozen weight gets the hook too, since a caller may unfreeze it later
            copy.register_post_accumulate_grad_hook(partial(self._take_gradient, on_host))
        copy.requires_grad_(on_host.requires_grad)
        return copy

    def _without_storage(self, on_host: nn.Parameter) -> nn.Parameter:
        copy = self._new_copy(on_host)
        copy.untyped_storage().resize_(0)
        return copy


def _divided(model: TransformerDecoder) -> tuple[list[_Weight], list[list[_Weight]]]:
    """Returns the weights outside the blocks, and those of each block. A module that blocks share counts as outside."""
    owners: dict[nn.Module, set[int | None]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        owners.setdefault(module, set()).add(int(path.split(".")[1]) if path.startswith("layers.") else None)
    outer: list[_Weight] = []
    blocks: list[list[_Weight]] = [[] for _ in model.layers]
    for module, (owner, *others) in owners.items():
        group = outer if owner is None or others else blocks[owner]
        group += [_Weight(module, name, parameter) for name, parameter in module.named_parameters(recurse=False)]
    return outer, blocks


def _substitute(weights: Sequence[_Weight], copies: Sequence[nn.Parameter]) -> None:
    for (module, name, on_host), copy in zip(weights, copies, strict=True):
        if module._parameters[name] is not on_host:
            raise UserError(
                f"The parameter '{name}' of a {type(module).__name__} was replaced after the model was placed, and "
                "parallel.cpu_offload would ignore the new one. Replace it before run.place, or copy into it."
            )
        module._parameters[name] = copy


def _restore(weights: Sequence[_Weight]) -> None:
    for module, name, on_host in weights:
        module._parameters[name] = on_host
