"""The Engine: a model on its devices and its optimizer, used by a recipe's trainer or by your own loop."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.backends import backend_for
from torchtune_neuron.checkpoint.folders import atomic_folder
from torchtune_neuron.config import DistributedConfig
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.loading import config_from_python
from torchtune_neuron.data.in_memory import tokenize_rows
from torchtune_neuron.engine.objectives import Objective, named, token_loss
from torchtune_neuron.engine.runtime import Runtime
from torchtune_neuron.engine.sampling import TrainedSampler
from torchtune_neuron.engine.starting import agreed_dtype, start_runtime
from torchtune_neuron.engine.step import DIVISORS, LossScale, Per, Step
from torchtune_neuron.engine.writing import ModelWriter
from torchtune_neuron.forest import Forest, Sample
from torchtune_neuron.forest.packing import PackedBatch
from torchtune_neuron.job.job import job_without_data
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.optim.optimizers import Optimizer, build_optimizer
from torchtune_neuron.parallel.processes import guest_process_group, joined
from torchtune_neuron.planning.costs.memory import with_sampling
from torchtune_neuron.planning.workload import Workload
from torchtune_neuron.utils.console import log, showing_log
from torchtune_neuron.utils.errors import TuneError, UserError

_KEYS_OF_A_RUN = ("dataset", "output_dir", "epochs", "max_steps", "lr_scheduler", "save_", "resume_", "metric_", "ray")


class Engine:
    """Every process must make the same calls with the same samples, and gets the same results."""

    def __init__(self, runtime: Runtime, model: TransformerDecoder) -> None:
        self.runtime, self.model = runtime, model
        self.loss_scale = LossScale.for_dtype(runtime.config.dtype)
        self._steps = 0
        self._open: Step | None = None  # set between `forward_backward` and `optim_step`
        self._calls: list[tuple[PackedBatch, Objective, Per]] = []  # that step's calls, to repeat on fp16 overflow
        self._can_train = True  # a failed step can leave a sharded model in a state that cannot be undone

    @classmethod
    @contextmanager
    def open(cls, model: Any, **settings: Any) -> Iterator[Self]:
        """Loads a model for training, on one device or on each rank under torchrun. `settings` are config keys."""
        if unused := [key for key in settings if key.startswith(_KEYS_OF_A_RUN)]:
            raise UserError(f"An Engine has no data, schedule or output folder, so it does not use '{unused[0]}'.")
        config = config_from_python(DistributedConfig, None, {"model": model, "dataset": "none", **settings})
        backend = backend_for(with_profiles(config).device)
        with showing_log(), guest_process_group(backend), joined(backend, distributed=True) as group:
            dtype = agreed_dtype(config, backend, group)
            with group.main_first():
                job = job_without_data(config, dtype)
            runtime = start_runtime(job, Workload(job.config), backend, group)
            built = runtime.build_model()
            runtime.place(built)
            runtime.load(built, runtime.starting_weights())
            built.tie_weights()
            yield cls(runtime, built)

    @cached_property
    def optimizer(self) -> Optimizer:
        """Created on first use, for the parameters that require a gradient at that point."""
        runtime, pieces = self.runtime, self.writer.weight_map.pieces
        parameters = runtime.placement.trainable(self.model)
        groups = {name: group for name in parameters if (group := runtime.job.selection.group(pieces[name][0].name))}
        return build_optimizer(parameters, groups, runtime.config, runtime.placement)

    @cached_property
    def writer(self) -> ModelWriter:
        return ModelWriter(self.runtime, self.model)

    @cached_property
    def sampler(self) -> TrainedSampler:
        return TrainedSampler(self.runtime, self.model)

    def sampling_obstacle(self) -> str | None:
        """Returns the reason why `sampler` cannot be used in a job that was not planned to generate, or None."""
        runtime, plan = self.runtime, self.runtime.plan
        if runtime.backend.is_static:
            return "this device would compile a new program for each token"
        if plan.mesh.tensor > 1 or not plan.mesh.is_plain:
            return "no single device runs the whole model"
        if not with_sampling(plan.memory_inputs).fits(plan.budget):
            return "the whole model does not fit on one device"
        return None if self.sampler.matches_model and not runtime.config.modules else "the model has custom modules"

    def tokenize(self, rows: Iterable[Any], **options: Any) -> list[Sample]:
        """Tokenizes rows in any format that `dataset` accepts. Each sample's `index` is the number of its row.

        `options` are dataset options, such as `columns` and `system_prompt`.
        """
        config, vocab_size = self.runtime.config, self.model.architecture.vocab_size
        return tokenize_rows(rows, self.runtime.job.chat_format, config, vocab_size, options)

    def forward_backward(
        self, samples: Sequence[Sample], objective: Objective = token_loss, per: Per = "token"
    ) -> dict[str, float]:
        """Adds the gradient of these samples to the next `optim_step`, and returns the objective's sums over them.

        If it raises or is interrupted, the whole step is dropped, including the gradient from earlier calls.
        """
        if not self._can_train:
            raise UserError("After a failed step, this sharded model cannot train any further. Open a new Engine.")
        if self.runtime.config.steps_in_backward:
            raise UserError(
                "optimizer.in_backward needs the learning rate before backward, and forward_backward does not have it. "
                "Turn it off, or train with a recipe."
            )
        if per not in DIVISORS or any(per != earlier for _, _, earlier in self._calls):
            raise UserError("per must be 'token' or 'sample', and the same in all calls of one step.")
        call = self._packed(samples), objective, per
        with self._dropping_the_step_on_failure():
            sums = self._accumulate(*call)
            self._calls.append(call)
        return sums

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Updates the weights with the gradient averaged over the step's trained tokens or samples. Returns the means.

        `lr` defaults to `optimizer.lr`. The result also has `grad_norm`, measured before clipping. If the loss or the
        gradient is not finite, this raises, and the step is dropped without changing any weight.
        """
        if self._open is None:
            raise UserError("Call forward_backward before optim_step.")
        if lr is not None and not (lr >= 0 and self.optimizer.peak_lr):
            raise UserError("lr must be at least 0, and optimizer.lr above 0.")
        scale_before = replace(self.loss_scale)
        with self._dropping_the_step_on_failure():
            while step := self._open:
                self._open, step.lr_factor = None, 1.0 if lr is None else lr / self.optimizer.peak_lr
                step.update(only_if_finite=True)
                if step.overflowed:
                    for call in self._calls:
                        self._accumulate(*call)
                means = step.means()
            self._calls = []
        if not math.isfinite(means["loss"] + means["grad_norm"]):
            self.loss_scale = scale_before
            raise TuneError(
                f"Step {self._steps + 1} is not finite, and changed no weight: {means}. "
                "Try a lower learning rate, or dtype=mixed."
            )
        self._steps += 1
        return means

    def log_probs(
        self, samples: Sequence[Sample], *, temperature: float = 1.0, reference: bool = False
    ) -> list[Tensor]:
        """Returns the log-probabilities of each sample's trained tokens, in order, on the CPU and without a gradient.

        With `reference`, they are computed with the weights that training started from.
        """
        if self.runtime.config.packing == "concat":
            raise UserError(
                "Under packing=concat samples attend to one another, so per-sample log-probabilities are undefined. "
                "Use another packing."
            )
        batch = self._packed([replace(sample, index=index) for index, sample in enumerate(samples)])
        counts = [sum(len(sequence.targets) for sequence in sample.sequences) for sample in samples]
        starts, found = np.cumsum([0, *counts]), torch.zeros(sum(counts))
        with self._with_starting_weights() if reference else nullcontext(), self.evaluating():
            for forest in self.runtime.forests(batch):
                values = self.model(forest, lambda logits: logits.at_temperature(temperature).log_probs())
                self.runtime.backend.flush()
                for index, own in _by_sample(forest.map(Tensor.cpu), values.cpu()):
                    found[starts[index] : starts[index + 1]] = self.runtime.placement.reported(own)
        return list(self.runtime.group.sum(found).split(counts))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Saves the model, or its adapter under LoRA, to a new folder that `load` and transformers or PEFT can read."""
        path = Path(folder).expanduser().resolve()
        if self.runtime.group.on_main(lambda: path.is_file() or any(path.glob("*"))):
            raise UserError(f"{path} exists and is not empty. Choose a new folder.")
        with atomic_folder(path, self.runtime.group) as partial:
            self.writer.write(partial, "Finetuned by torchtune-neuron.")
        return path

    def step(
        self,
        batch: PackedBatch,
        *,
        number: int,
        lr_factor: float = 1.0,
        per: Per = "token",
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Step:
        """Starts a step, which a recipe then runs pass by pass."""
        return Step(
            self.runtime, self.model, self.optimizer, self.loss_scale, batch, number, lr_factor, per, should_stop
        )

    def evaluate(
        self, batches: Iterable[PackedBatch], objective: Objective, per: Per, should_stop: Callable[[], bool]
    ) -> dict[str, float] | None:
        """Returns the mean of each of the objective's sums, or None if `should_stop` interrupted it."""
        runtime, names, results, count = self.runtime, [], [], 0
        with self.evaluating():
            for batch in batches:
                count += batch.counts[DIVISORS[per]]
                for index, forest in enumerate(runtime.forests(batch)):
                    if (runtime.placement.runs_passes_in_turn or not index) and should_stop():
                        return None
                    sums = named(objective(self.model, forest))
                    names = list(sums)
                    results.append(torch.stack([value.float() for value in sums.values()]))
                    runtime.backend.flush()
        own = runtime.placement.reported(torch.stack([result.cpu() for result in results]).double().sum(0))
        return {name: total / count for name, total in zip(names, runtime.group.sum(own).tolist(), strict=True)}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns gradients and dropout off. Afterwards, frees any sharded weights that were gathered."""
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train()
            self.runtime.placement.reshard(self.model)

    @cached_property
    def _starting_values(self) -> dict[str, Tensor]:
        """This process's shards of the trainable weights as they were at the start, on the CPU."""
        placement, read, found = self.runtime.placement, self.runtime.starting_weights(), {}
        for name, parameter in placement.trainable(self.model).items():
            shard = placement.shard(name, parameter)
            found[name] = torch.empty_like(shard.values, device="cpu")
            self.writer.weight_map.load(name, shard._replace(values=found[name]), read)
        return found

    @contextmanager
    def _with_starting_weights(self) -> Iterator[None]:
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def _swap_weights(self) -> None:
        placement, other = self.runtime.placement, self._starting_values
        for name, parameter in placement.trainable(self.model).items():
            values = placement.shard(name, parameter).values
            swapped_in, other[name] = other[name], values.to("cpu", copy=True)
            values.copy_(swapped_in)

    def _packed(self, samples: Sequence[Sample]) -> PackedBatch:
        if not (len(samples) and all(isinstance(sample, Sample) for sample in samples)):
            raise UserError("Pass a list of at least one Sample. engine.tokenize(rows) creates them.")
        longest = max(len(sequence.tokens) for sample in samples for sequence in sample.sequences)
        if longest > self.runtime.plan.packer.max_seq_len:
            raise UserError(
                f"A sample has {longest:,} tokens, more than the engine was planned for. Raise max_seq_len."
            )
        batch = self.runtime.plan.packer.pack(samples)
        if not batch.counts["tokens_trained"]:
            raise UserError("These samples have no token to train on: all their weights are 0.")
        return batch

    @contextmanager
    def _dropping_the_step_on_failure(self) -> Iterator[None]:
        """Drops the step's whole gradient on failure, since part of it cannot be undone. A retry then counts once."""
        try:
            yield
        except BaseException:
            if self._calls:
                log.warning("The step failed, and its gradient is dropped. Repeat all its forward_backward calls.")
            self._open, self._calls, self.model.routings, self._can_train = None, [], None, False
            is_reset = self.runtime.placement.abandon_step(self.model)
            self.model.zero_grad(set_to_none=not self.runtime.backend.keeps_gradients)
            self._can_train = is_reset
            raise

    def _accumulate(self, batch: PackedBatch, objective: Objective, per: Per) -> dict[str, float]:
        if self._open:
            self._open.extend(batch)
        step = self._open = self._open or self.step(batch, number=self._steps + 1, per=per)
        earlier = dict(step.sums)
        for forest in step.passes():
            step.backward(objective(self.model, forest))
        added = torch.stack([value - earlier.get(name, 0) for name, value in step.sums.items()]).cpu()
        totals = self.runtime.group.sum(self.runtime.placement.reported(added))
        return dict(zip(step.sums, totals.tolist(), strict=True))


def _by_sample(forest: Forest, values: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Splits `values`, which has one entry per target, by sample. Yields each sample's index with its values."""
    is_real = forest.targets.weight != 0
    sequences, order = forest.targets.sequence[is_real].sort(stable=True)
    indices, counts = forest.samples[forest.answer_of[sequences] // 2].unique_consecutive(return_counts=True)
    return zip(indices.tolist(), values[is_real][order].split(counts.tolist()), strict=True)
