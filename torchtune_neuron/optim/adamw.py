"""AdamW on this process's shards, with its state (Adam's moments) in fp32, bf16 or 8 bits."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from torchtune_neuron.backends import host_backend
from torchtune_neuron.config.schema import GroupSection, OptimizerSection
from torchtune_neuron.native import library
from torchtune_neuron.optim import rounding
from torchtune_neuron.parallel.placement import Placement
from torchtune_neuron.utils import transfers
from torchtune_neuron.utils.seeds import derive_seed

MOMENTS = ("exp_avg", "exp_avg_sq")
_LrAndDecay = tuple[float, float]  # a learning rate and a weight decay


class AdamW:
    starts_after = 0  # the step after which the optimizer state was last reset

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        groups: dict[str, GroupSection],
        section: OptimizerSection,
        placement: Placement,
        seed: int,
        compile: bool,
    ) -> None:
        assert section.lr != "auto"
        self.peak_lr, self.parameters = section.lr, parameters
        # Checkpoints store this name, and a resume compares it.
        self.name = "AdamW" + (" with 8-bit moments" if section.state_bits else "")
        self._section, self._placement, self._seed, self._backend = section, placement, seed, placement.backend
        self._groups, held = groups, {name: weight for name, weight in parameters.items() if self.has_moments(name)}
        dtypes = (torch.int8, torch.uint8) if section.state_bits else (None, None)
        self.state: dict[str, dict[str, Tensor]] = {
            kind: {name: placement.zeros_like(name, weight, dtype or weight.dtype) for name, weight in held.items()}
            for kind, dtype in zip(MOMENTS, dtypes, strict=True)
        }
        self._device = next(iter(parameters.values())).device
        self._is_offloaded = self._device.type != self._backend.device.type
        self._is_compiled = compile and not self._is_offloaded
        runs_on = host_backend() if self._is_offloaded else self._backend
        self._has_native_kernel = runs_on.kernels(is_compiled=False) == "native"
        self._update: Callable[..., None] = _update
        if self._is_compiled:  # slices have many lengths, and only a static device needs a program for each length
            self._update = (
                self._backend.compile(_update) if self._backend.is_static else torch.compile(_update, dynamic=True)
            )

    def has_moments(self, name: str) -> bool:
        return True

    def prepare_to_load(self) -> None: ...

    def begin(self, step: int, lr_factor: float, gradient_factor: Tensor | None) -> None:
        """Starts a step. Gradients are multiplied by `gradient_factor` as they are read."""
        self._step, self._lr = step - self.starts_after, self.peak_lr * lr_factor
        factor = torch.ones(1) if gradient_factor is None else gradient_factor.reshape(1)
        self._gradient_factor = factor.to(self._device)
        self._numbers: dict[_LrAndDecay, Tensor] = {}

    def _lr_and_decay(self, name: str) -> _LrAndDecay:
        """Returns a parameter's learning rate in this step, and its weight decay."""
        if (group := self._groups.get(name)) is None:
            return self._lr, self._section.weight_decay
        return (
            self._lr * group.lr_scale,
            self._section.weight_decay if group.weight_decay is None else group.weight_decay,
        )

    def _numbers_for(self, lr_and_decay: _LrAndDecay) -> Tensor:
        """Returns all scalars that change between steps as one tensor, so that no compiler treats them as constants."""
        if lr_and_decay not in self._numbers:
            (lr, weight_decay), (beta1, beta2), step = lr_and_decay, self._section.betas, self._step
            root, factor = (1 - beta2**step) ** 0.5, self._gradient_factor
            numbers = torch.tensor(
                [1 - lr * weight_decay, -lr * root / (1 - beta1**step), self._section.eps * root, step]
            )
            self._numbers[lr_and_decay] = torch.cat([transfers.to_device(numbers, self._device), factor, 1 / factor])
        return self._numbers[lr_and_decay]

    @torch.no_grad()
    def update(self, names: list[str]) -> None:
        fused: dict[_LrAndDecay, list[list[Tensor]]] = {}
        for name in names:
            parameter = self.parameters[name]
            if parameter.grad is None:
                continue
            held = (parameter, parameter.grad, *(self.state[kind][name] for kind in MOMENTS))
            shards = [self._placement.shard(name, tensor) for tensor in held]
            tensors = [shard.values for shard in shards]
            rounds, lr_and_decay = tensors[2].dtype != torch.float32, self._lr_and_decay(name)
            # The seed depends on the shard's position and not on the rank, so that replicas round identically.
            seed = derive_seed(self._seed, self._step, name, [span.start for span in shards[0].region])
            if self._backend.is_static:
                if rounds:
                    self._backend.seed(seed)
                noise = torch.rand_like(tensors[0], dtype=torch.float32) if rounds else None
                self._update(*tensors, self._numbers_for(lr_and_decay), self._section.betas, noise)
            elif rounds:
                for *slices, noise in self._slices(tensors, seed):
                    if self._has_native_kernel and _are_plain_bf16(slices):
                        library.run("adamw", *slices, noise, self._numbers_for(lr_and_decay), *self._section.betas)
                    elif self._is_compiled or self._section.state_bits or not self._backend.has_fused_adamw:
                        self._update(*slices, self._numbers_for(lr_and_decay), self._section.betas, noise)
                    else:
                        self._update_widened(lr_and_decay, slices, noise)
            elif not self._backend.has_fused_adamw:
                self._update(*tensors, self._numbers_for(lr_and_decay), self._section.betas, None)
            elif tensors[0].numel():
                fused.setdefault(lr_and_decay, []).append([tensors[0], tensors[1].contiguous(), *tensors[2:]])
        for lr_and_decay, listed in fused.items():
            self._update_fused(lr_and_decay, *map(list, zip(*listed, strict=True)))

    def _slices(self, tensors: list[Tensor], seed: int) -> Iterator[list[Tensor]]:
        """Yields matching slices of the tensors, followed by rounding noise of the same length.

        Without slicing, fp32 copies of a whole embedding would take more memory than the state that they update.
        """
        window = size = len(self._noise) // 2
        if self._is_offloaded:  # smaller slices, with the device's noise
            size = math.gcd(window, host_backend().optimizer_slice)
        # The second tensor is only read, so it may be copied. The others are updated in place, and must be views.
        flat = [tensor.reshape(-1) if index == 1 else tensor.view(-1) for index, tensor in enumerate(tensors)]
        for start in range(0, len(flat[0]), size):
            slices = [tensor[start : start + size] for tensor in flat]
            offset = derive_seed(seed, start - start % window) % window + start % window
            yield [*slices, self._noise[offset : offset + len(slices[0])]]

    @cached_property
    def _noise(self) -> Tensor:
        """The table of noise for stochastic rounding.

        Drawing new noise would take longer than the update, so each slice reads a window of this one table.
        """
        size = self._backend.optimizer_slice
        if self._is_compiled:  # a compiled update makes no temporary copies that must fit the CPU's cache
            size = max(size, 1 << 22)
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "rounding"))
        # Every level occurs equally often. Random draws would misrepresent rare levels, which tiny updates depend on.
        table = torch.randperm(size, generator=generator, dtype=torch.int32) % rounding.NOISE_LEVELS
        if self._is_compiled and self._backend.has_own_memory:  # the kernel is limited by the bytes that it reads
            table = rounding.packed_noise(table)
        return table.to(self._device).repeat(2)

    def _update_widened(self, lr_and_decay: _LrAndDecay, slices: list[Tensor], noise: Tensor) -> None:
        """Updates bf16 slices in fp32, and rounds them stochastically.

        torch's fused kernel sweeps memory once where `_update` takes eight sweeps, but in bf16 it rounds to nearest.
        """
        weight, gradient, mean, square = (tensor.float() for tensor in slices)
        self._update_fused(lr_and_decay, [weight], [gradient], [mean], [square])
        for stored, exact in ((slices[0], weight), (slices[2], mean), (slices[3], square)):
            stored.copy_(rounding.to_bf16(exact, noise))

    def _update_fused(
        self,
        lr_and_decay: _LrAndDecay,
        weights: list[Tensor],
        gradients: list[Tensor],
        means: list[Tensor],
        squares: list[Tensor],
    ) -> None:
        section, step, gradient_scale = (
            self._section,
            self._numbers_for(lr_and_decay)[3],
            self._numbers_for(lr_and_decay)[5],
        )
        torch._fused_adamw_(
            *(weights, gradients, means, squares, [], [step] * len(weights)),
            lr=lr_and_decay[0],
            beta1=section.betas[0],
            beta2=section.betas[1],
            weight_decay=lr_and_decay[1],
            eps=section.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=gradient_scale,
        )


def _are_plain_bf16(tensors: list[Tensor]) -> bool:
    return all(tensor.dtype == torch.bfloat16 for tensor in tensors) and library.accepts(*tensors)


def _update(
    weight: Tensor,
    gradient: Tensor,
    first: Tensor,
    second: Tensor,
    numbers: Tensor,
    betas: tuple[float, float],
    noise: Tensor | None,
) -> None:
    decay, step_size, eps, _, factor, _ = numbers.unbind()
    in_8_bits = not first.is_floating_point()
    mean, square = rounding.from_8_bits(first, second) if in_8_bits else (first.float(), second.float())
    gradient = gradient.float().mul_(factor)
    mean = mean.lerp_(gradient, 1 - betas[0])
    square = square.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
    exact = weight.float().mul_(decay).addcdiv_(mean * step_size, square.sqrt().add_(eps))
    if noise is None:
        return  # everything is in fp32, and was updated in place
    if weight.dtype == torch.bfloat16:
        weight.copy_(rounding.to_bf16(exact, noise))
    moments = (
        rounding.to_8_bits(mean, square, noise)
        if in_8_bits
        else (rounding.to_bf16(moment, noise) for moment in (mean, square))
    )
    for stored, rounded in zip((first, second), moments, strict=True):
        stored.copy_(rounded)
