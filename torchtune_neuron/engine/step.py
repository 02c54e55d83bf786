"""One optimizer step: its passes, their gradients, and the update."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from torchtune_neuron.engine.objectives import named
from torchtune_neuron.engine.runtime import Runtime
from torchtune_neuron.forest import Forest, Sample
from torchtune_neuron.forest.packing import PackedBatch
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.experts.balance import load_summary
from torchtune_neuron.modules.target_logits import Sums
from torchtune_neuron.optim.optimizers import Optimizer
from torchtune_neuron.utils import transfers
from torchtune_neuron.utils.errors import TuneError
from torchtune_neuron.utils.seeds import derive_seed

Per = Literal["token", "sample"]
DIVISORS = {"token": "tokens_trained", "sample": "samples"}  # the count that a step's sums are divided by
_FIRST_LOSS_SCALE, _STEPS_BEFORE_GROWTH = 2.0**16, 2000


@dataclass
class LossScale:
    """Keeps fp16 gradients in range. A step that overflows is repeated at a lower scale, never skipped."""

    value: float = 1.0
    good_steps: int = 0

    @classmethod
    def for_dtype(cls, dtype: str) -> "LossScale":
        return cls(_FIRST_LOSS_SCALE if dtype == "fp16" else 1.0)

    def accepts(self, gradient_norm: float) -> bool:
        if gradient_norm < float("inf") or self.value < 2**-10:  # below that scale, the trainer stops the run
            self.good_steps += 1
            if self.good_steps == _STEPS_BEFORE_GROWTH:
                self.value, self.good_steps = self.value * 2, 0
            return True
        self.value, self.good_steps = self.value / 2, 0
        return False


class Step:
    """One optimizer step. A recipe calls `backward` once for each of `passes()`, and then calls `update`."""

    _passes_left: int
    _passes_done: int
    _expert_load: Tensor | None  # [layers, experts]

    def __init__(
        self,
        runtime: Runtime,
        model: TransformerDecoder,
        optimizer: Optimizer,
        scale: LossScale,
        batch: PackedBatch,
        number: int,
        lr_factor: float,
        per: Per,
        should_stop: Callable[[], bool],
    ) -> None:
        self.number, self.lr_factor = number, lr_factor
        self.results: Tensor | None = None  # after the update: the gradient norm, and the mean of each sum
        self.record: dict[str, object] = {"step": number, "lr": optimizer.peak_lr * lr_factor, **batch.counts}
        self.samples = batch.samples
        self.is_cut_short = self.overflowed = False
        self._runtime, self._model, self._optimizer, self._scale = runtime, model, optimizer, scale
        self._per, self._should_stop = per, should_stop
        self._updates_done = 0
        self._begin(batch, batch.counts[DIVISORS[per]])

    def extend(self, batch: PackedBatch, count: float | None = None) -> None:
        """Adds a batch to the step, for the next `passes()`."""
        self._batch, self._batch_count = batch, count or batch.counts[DIVISORS[self._per]]
        self._count += self._batch_count
        self._passes_left += len(batch.passes) // self._runtime.plan.mesh.data_ranks

    def updates(self) -> Iterator[int]:
        """Counts the updates of a method that makes several per step. An update that overflowed in fp16 is repeated."""
        while self._updates_done < self._runtime.job.method.updates_per_step and not self.is_cut_short:
            yield self._updates_done

    def passes(self, samples: Sequence[Sample] | None = None, divisor: float | None = None) -> Iterator[Forest]:
        """Yields a forest for each of this process's passes. It ends early if the run is asked to stop.

        A recipe can pass its own `samples` to replace the step's, and a `divisor` to divide their summed loss by.
        """
        runtime, placement = self._runtime, self._runtime.placement
        if samples is not None:
            batch = runtime.plan.packer.pack(samples)
            self.record |= batch.counts | {"samples": len(self.samples)}
            self._begin(batch, divisor or batch.counts[DIVISORS[self._per]])
        for index, forest in enumerate(runtime.forests(self._batch), self._passes_done):
            may_stop = not self._updates_done and (placement.runs_passes_in_turn or not index)
            if may_stop and self._should_stop():  # never between a step's updates, where it could not resume
                self.is_cut_short = True
                return
            place = index, placement.data_ranks[0], *placement.noise_key
            runtime.backend.seed(derive_seed(runtime.config.seed, self.number, *place))
            self._model.routings = []
            yield forest

    def backward(self, sums: Sums) -> None:
        """Adds the gradient of what an objective returned for the current pass."""
        placement, sums = self._runtime.placement, self._with_routing(named(sums))
        self._passes_left, self._passes_done = self._passes_left - 1, self._passes_done + 1
        loss = sums["loss"] * self._on_device(self._scale.value * placement.loss_factor / self._divisor)
        if self._runtime.config.steps_in_backward:
            self._backward_with_updates(loss)
        else:
            placement.backward(self._model, loss, is_last_pass=not self._passes_left)
        for name, value in sums.items():
            self.sums[name] = value.detach().float() + (self.sums[name] if name in self.sums else self._on_device(0.0))
        self._runtime.backend.flush()

    def log(self, **values: float) -> None:
        """Adds numbers to this step's line of metrics.jsonl."""
        self.record |= values

    @torch.no_grad()
    def update(self, *, only_if_finite: bool = False) -> None:
        """Sums the gradients over the ranks, clips them, and updates the weights.

        With `only_if_finite`, it waits for the device, and skips the update if the loss or gradient is not finite.
        """
        if self.is_cut_short:
            return
        if self._passes_left:
            raise RuntimeError("Call step.backward() once for each of step.passes(), and then step.update().")
        config, placement, optimizer = self._runtime.config, self._runtime.placement, self._optimizer
        placement.reduce_gradients(self._model)
        self._measure(optimizer.parameters)
        weight = self._on_device(placement.counts_results / self._count)
        sums = torch.where(weight > 0, torch.stack(list(self.sums.values())) * weight, 0)  # unreported sums may be NaN
        square = torch.cat(self._norms).square().sum().to(sums.device) if self._norms else sums.new_zeros(())
        totals = placement.sum(torch.cat([square[None], sums]))
        unscale = self._on_device(self._divisor / self._count / self._scale.value)
        norm = totals[0].sqrt() * unscale
        self.overflowed = config.dtype == "fp16" and not self._scale.accepts(norm.item())
        is_refused = only_if_finite and not (norm + totals[1 + list(self.sums).index("loss")]).isfinite().item()
        if not (self.overflowed or is_refused or config.steps_in_backward):
            clipping = (config.clip_grad_norm / (norm + 1e-6)).clamp(max=1) if config.clip_grad_norm else 1
            optimizer.begin(self._update_number, self.lr_factor, unscale * clipping)
            optimizer.update(list(optimizer.parameters))
            placement.after_update(self._model)
        if not self.overflowed:
            self._updates_done += 1
        load = {} if self._expert_load is None else load_summary(placement.sum(self._expert_load))
        self._names = [*self.sums, *load]
        self.results = torch.cat([norm[None], totals[1:], *(value[None] for value in load.values())])
        self._model.zero_grad(set_to_none=not self._runtime.backend.keeps_gradients)
        self._runtime.backend.flush()

    def means(self) -> dict[str, float]:
        """Returns the mean of each sum, and `grad_norm`. Call it after `update`. It waits for the device."""
        assert self.results is not None
        norm, *means = self.results.tolist()
        return dict(zip(self._names, means, strict=True)) | {"grad_norm": norm}

    def _begin(self, batch: PackedBatch, divisor: float) -> None:
        # Backward divides by the first batch's count. If more batches follow, `update` corrects for that.
        self._divisor, self._count = divisor, 0.0
        self._passes_left = self._passes_done = 0
        self.sums: dict[str, Tensor] = {}
        self._norms: list[Tensor] = []
        self._expert_load = None
        self.extend(batch, divisor)

    @property
    def _update_number(self) -> int:
        return (self.number - 1) * self._runtime.job.method.updates_per_step + self._updates_done + 1

    def _with_routing(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        """Records the experts' load in this pass, and adds their balance loss, averaged over the batch's tokens."""
        routings, self._model.routings = self._model.routings, None
        if not routings:
            return sums
        load = routings[-1].load()
        self._expert_load = load if self._expert_load is None else self._expert_load + load
        if not (weight := self._runtime.job.router_loss_weight):
            return sums
        samples = (sample for one_pass in self._batch.passes for sample in one_pass)
        slots = sum(len(sequence.inputs) for sample in samples for sequence in sample.sequences)
        balance = routings[-1].balance_loss() * (self._batch_count / slots)
        return sums | {"loss": sums["loss"] + weight * balance, "router_loss": balance}

    def _backward_with_updates(self, loss: Tensor) -> None:
        if self._passes_left:
            raise TuneError(
                f"Step {self.number} needs several passes (micro-batches), which optimizer.in_backward cannot do. "
                "Lower the batch size, or turn optimizer.in_backward off."
            )

        def update(name: str, parameter: nn.Parameter) -> None:
            self._measure({name: parameter})
            self._optimizer.update([name])
            parameter.grad = None

        self._optimizer.begin(self.number, self.lr_factor, None)
        parameters = self._optimizer.parameters.items()
        hooks = [parameter.register_post_accumulate_grad_hook(partial(update, name)) for name, parameter in parameters]
        loss.backward()
        for hook in hooks:
            hook.remove()

    def _measure(self, parameters: dict[str, nn.Parameter]) -> None:
        """Records the gradient norms of the shards that this process is responsible for."""
        placement = self._runtime.placement
        shards = (placement.shard(name, value.grad) for name, value in parameters.items() if value.grad is not None)
        if gradients := [shard.values for shard in shards if shard.is_primary and shard.values.numel()]:
            self._norms.append(self._runtime.backend.norms(gradients))

    def _on_device(self, number: float) -> Tensor:
        """Wraps a number in a tensor, because a compiler could bake a Python number into its program."""
        return transfers.to_device(torch.tensor([number], dtype=torch.float32), self._runtime.backend.device)[0]
