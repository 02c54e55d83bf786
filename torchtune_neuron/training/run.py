"""A run: its processes, its job and plan, its data and its output folder."""

import errno
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from torchtune_neuron.backends import Backend, backend_for
from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG, AdaptedWeights, StoredAdapter
from torchtune_neuron.checkpoint.folders import remove_leftovers
from torchtune_neuron.checkpoint.reading import Read
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.checkpoint.source import ModelSource
from torchtune_neuron.config.hardware import with_profiles
from torchtune_neuron.config.schema import Change, Config, DistributedConfig, as_list
from torchtune_neuron.data.steps import cut_into_batches
from torchtune_neuron.engine import Engine
from torchtune_neuron.engine.objectives import Objective
from torchtune_neuron.engine.starting import agreed_dtype, start_runtime
from torchtune_neuron.engine.step import Per
from torchtune_neuron.forest import Sample
from torchtune_neuron.forest.packing import PackedBatch
from torchtune_neuron.job.job import Prepared, prepare
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.parallel.processes import joined
from torchtune_neuron.planning.advice import changes_that_fit
from torchtune_neuron.planning.planner import measured_workload
from torchtune_neuron.training.loggers import Loggers, require_loggers
from torchtune_neuron.training.signals import Signals
from torchtune_neuron.training.storage import output
from torchtune_neuron.training.storage.background import Background
from torchtune_neuron.training.storage.checkpoints import find_start
from torchtune_neuron.training.storage.disk_space import require_disk_space
from torchtune_neuron.training.storage.disks import with_disk_leaders
from torchtune_neuron.training.storage.inputs import data_digests, model_digests
from torchtune_neuron.training.storage.mirror import Mirror
from torchtune_neuron.training.storage.result import state_of_finished_run
from torchtune_neuron.training.storage.resuming import changed_inputs, report_changes, require_allowed, with_pins
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.hub import ModelFiles
from torchtune_neuron.utils.version import __version__


class Run:
    """One training run.

    Entering checks everything that can be checked without weights. `config` then holds every value used.
    """

    backend: Backend
    folder: RunFolder
    saved: TrainerState | None
    changed: dict[str, Change]  # the keys whose data or model is not that of `saved`
    mirror: Mirror | None  # in the main process

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    def output_dir(self) -> Path:
        return self.folder.path

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.backend = backend_for(with_profiles(self.config).device)
            distributed = isinstance(self.config, DistributedConfig)
            if not distributed and int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise UserError("This recipe runs on one device. For several processes, use full_finetune_distributed.")
            self.group = stack.enter_context(joined(self.backend, distributed=distributed))
            self.signals, self.loggers = Signals(self.group), Loggers()
            self._find_checkpoint()
            self._prepare()
            self._claim_output(stack)
            stack.enter_context(self._explaining_shortages())
            self.background = Background()
            stack.enter_context(self.background.finishing(holds_up_others=self.group.size > 1))  # under the lock
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def build_model(self) -> TransformerDecoder:
        """Builds the model on the meta device, with adapters if the config has a `lora` section."""
        return self.runtime.build_model(_adapter_in(self.checkpoint) if self.checkpoint and self.config.lora else None)

    def place(self, model: TransformerDecoder) -> None:
        """Shards the model as planned, and gives it memory on the devices."""
        self.runtime.place(model)

    def load_weights(self, model: TransformerDecoder) -> None:
        """Loads the checkpoint's weights when resuming, and otherwise the starting weights."""
        read = self.weights_in(self.checkpoint) if self.checkpoint else self.runtime.starting_weights()
        self.runtime.load(model, read)
        _ = self.inputs  # computed now, since the files may be replaced before the first save

    def load_teacher(self) -> TransformerDecoder:
        """Loads the frozen model that `distill.teacher` names, placed as the student is."""
        if "teacher" not in self.job.frozen_models:
            raise UserError("This recipe's config names no teacher. Derive it from DistillConfig.")
        return self.runtime.load_frozen("teacher")

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Digests of the data and the models, by which a resume tells whether they changed."""
        return self.group.on_main(lambda: data_digests(self.job, self.data) | model_digests(self.job))

    def weights_in(self, checkpoint: Path) -> Read:
        base = self.job.base
        if self.runtime.lora_spec:
            adapter = _adapter_in(checkpoint)
            adapter.require_base(base, any_weights="model" in as_list(self.config.resume_with_changed))
            return AdaptedWeights(base, self.runtime.lora_spec, adapter).read
        saved = ModelSource(ModelFiles.find(str(checkpoint)))
        if saved.architecture != base.architecture:
            raise UserError(f"{checkpoint} holds another architecture than {base.name}.")
        return saved.read

    def training_batch(self, indices: np.ndarray) -> PackedBatch:
        return self.plan.packer.pack(self.batches.samples(indices))

    def validation_batches(self) -> Iterator[PackedBatch]:
        """The validation data, whose samples are numbered after those of training."""
        if held_out := self.data.validation:
            for indices in cut_into_batches(held_out, np.arange(len(held_out)), self.config):
                yield self.plan.packer.pack(held_out.samples(indices, self.batches.sample_count))

    @property
    def longest_sequence(self) -> int:
        """The most tokens that a sequence may have, in the samples that a recipe makes itself."""
        return self.plan.packer.max_seq_len

    def validate(
        self,
        engine: Engine,
        objective: Objective,
        per: Per = "token",
        *,
        samples: Callable[[Sequence[Sample]], Sequence[Sample]],
    ) -> dict[str, float]:
        """The objective's means on the validation data. `samples` turns each batch's into the ones to score."""
        # All are made first, since `samples` may run the model itself.
        batches = [self.plan.packer.pack(samples(batch.samples)) for batch in self.validation_batches()]
        return engine.evaluate(batches, objective, per, lambda: False) or {}

    def _find_checkpoint(self) -> None:
        config = self.config
        self.folder = RunFolder(self.group.on_main(lambda: output.choose_output_dir(config)))
        self.mirror = None
        if url := config.remote_dir:
            self._restore(url)
        self._start = self.group.on_main(lambda: find_start(config, self.output_dir))
        self.checkpoint = checkpoint = self._start.checkpoint
        if checkpoint and checkpoint.parent == self.output_dir and len(self.group.disk_leaders) > 1:
            assert url is not None  # or else all nodes share one disk
            self._hand_to_every_disk(checkpoint, Mirror(url, self.output_dir))
        self.saved = self.group.on_main(lambda: self._state_in(checkpoint)) if checkpoint else None
        self.id = (self.saved and self.saved.run_id) or self.group.broadcast(uuid.uuid4().hex)
        if checkpoint and (checkpoint / ADAPTER_CONFIG).is_file() != bool(config.lora):
            raise UserError(
                f"{checkpoint} was saved {'without' if config.lora else 'with'} lora. Resume it the same way."
            )

    def _state_in(self, checkpoint: Path) -> TrainerState:
        if checkpoint == self.folder.adapter and self.config.resume_from_checkpoint is True:
            return state_of_finished_run(self.folder)
        return TrainerState.read(checkpoint)

    def _restore(self, url: str) -> None:
        """Brings each disk up to the remote copy, or refuses one of another run."""
        if self.config.output_dir:
            self.group = with_disk_leaders(self.group, self.output_dir)
        mirror = Mirror(url, self.output_dir)
        if self.config.resume_from_checkpoint is not True:
            is_own = Path(str(self.config.resume_from_checkpoint)).expanduser().resolve().parent == self.output_dir
            self.group.on_main(mirror.require_same_run if is_own else mirror.refuse_another_run)
        elif self.group.is_disk_leader:
            lock = output.lock(self.output_dir)
            try:
                mirror.restore()
            finally:
                lock.release()
        self.group.barrier()

    def _hand_to_every_disk(self, checkpoint: Path, mirror: Mirror) -> None:
        """The first node may have a checkpoint that it had not finished copying, and another node may be new."""

        def send() -> None:
            if not mirror.holds(checkpoint.name):
                mirror.claim(self._state_in(checkpoint).run_id)
                mirror.send(checkpoint)

        self.group.on_main(send)
        if self.group.is_disk_leader and not checkpoint.is_dir():
            mirror.fetch(checkpoint.name)
        self.group.barrier()

    def _prepare(self) -> None:
        config = with_pins(self.config, self.saved.settings) if self.saved else self.config
        dtype = agreed_dtype(config, self.backend, self.group)
        with self.group.main_first():
            prepared = prepare(config, dtype, checkpoint=self.checkpoint)
        self.job, self.data, self.batches = prepared
        for source in (self.job.base, *self.job.frozen_models.values(), self.job.first_adapter):
            if source and source.files:
                output.refuse_overlap(self.output_dir, source.files.folder)
        require_loggers(self.job.config)
        self.runtime = start_runtime(self.job, measured_workload(prepared, self.backend), self.backend, self.group)
        self.job, self.plan, self.config = self.runtime.job, self.runtime.plan, self.runtime.config
        self.changed = {}
        if self.saved and self.checkpoint:
            self._compare_with(self.saved, self.checkpoint, prepared._replace(job=self.job))
        elif config.resume_from_checkpoint:
            log.info(f"{self.output_dir} holds no checkpoint, so the run starts afresh.")

    def _compare_with(self, saved: TrainerState, checkpoint: Path, prepared: Prepared) -> None:
        """Refuses a checkpoint of other data or another model, before anything in the output folder is written."""
        if not self.config.lora:
            self.weights_in(checkpoint)  # which refuses another architecture
        inputs = self.inputs
        self.changed = self.group.on_main(lambda: changed_inputs(saved, checkpoint, prepared, inputs))
        require_allowed(self.changed, self.config, checkpoint)
        if self.config.lora:
            self.weights_in(checkpoint)  # which refuses a base that the adapter does not fit
        log.info(f"Resuming from {checkpoint}")
        if saved.total_steps:  # a bare adapter has no record to compare with
            report_changes(saved, self.config, self.batches, self.changed)
        if self.changed and saved.step >= self.batches.total_steps:
            log.warning("No step is left, so nothing is trained after that change. Raise epochs or max_steps.")

    def _claim_output(self, stack: ExitStack) -> None:
        self.group.barrier()
        if self.backend.only_traces:
            return
        folder = self.group.on_main(lambda: self._lock_output(stack))
        self.folder = RunFolder(folder)
        if self.group.is_disk_leader and not self.group.is_main:
            self._make_room(folder)
        if not self.folder.has_settings() and len(self.group.disk_leaders) == 1:
            raise UserError(f"output_dir {folder} must be on storage that all nodes share, or have a remote_dir.")
        log.info(f"Output: {folder}")

    def _lock_output(self, stack: ExitStack) -> Path:
        """Takes the output folder for this run, and writes its configs and versions there."""
        if not self.output_dir.exists():  # so that a refusal leaves no folder
            self._make_room(self.output_dir)
        folder = self.output_dir if self.config.output_dir else output.make_new_output_dir(self.config)
        stack.callback(output.lock(folder).release)
        # Another run may have come and gone since the folder was first looked at.
        if find_start(self.config, folder) != self._start:
            raise UserError(f"Another run wrote to {folder} while this one started. Run the command again.")
        self._make_room(folder)
        for checkpoint, fault in self._start.damaged:
            aside = checkpoint.with_name(f"{checkpoint.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
            log.warning(f"{checkpoint.name} is damaged: {fault} It is now {checkpoint.rename(aside).name}.")
        stack.callback(self.loggers.close)
        output.write_configs(folder, self.config)
        versions = {"torchtune_neuron": __version__, "torch": str(torch.__version__)}
        RunFolder(folder).record_versions(versions, self.saved.step if self.saved else 0, self.checkpoint)
        if url := self.config.remote_dir:
            self.mirror = Mirror(url, folder)
            self.mirror.claim(self.id, must_delete=bool(self.config.keep_last_n))
            self.mirror.send(failure=UserError)
        self.loggers.open(self.config, RunFolder(folder))
        return folder

    def _make_room(self, folder: Path) -> None:
        remove_leftovers(folder)
        output.remove_partial_records(folder)
        require_disk_space(self.job, self.plan, self.batches.epochs, folder)

    @contextmanager
    def _explaining_shortages(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise TuneError(
                f"Cannot write to {self.output_dir}: {error.strerror}. Its checkpoints are whole."
            ) from None
        except (RuntimeError, MemoryError) as error:
            signs = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED", "NRT_RESOURCE")
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not any(s in str(error) for s in signs):
                raise
            budget = round(0.8 * self.plan.memory.peak)
            advice = changes_that_fit(self.plan.memory_inputs, self.config, self.backend, budget)
            raise TuneError(f"The device ran out of memory. {advice}") from None


def _adapter_in(checkpoint: Path) -> StoredAdapter:
    return StoredAdapter(ModelFiles.find(str(checkpoint)))
