"""Decides when a run's checkpoints are due, saves them, and restores the optimizer from one."""

import time
from pathlib import Path

from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, RunFolder
from torchtune_neuron.data.steps import Batch
from torchtune_neuron.engine import Engine
from torchtune_neuron.training.run import Run
from torchtune_neuron.training.saving import Saver
from torchtune_neuron.training.storage.checkpoints import damage
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError


class Checkpoints:
    """Checkpoints a trainer's engine and state. Every process must make the same calls."""

    def __init__(self, run: Run, engine: Engine, state: TrainerState, saver: Saver) -> None:
        self._run, self._engine, self._state, self._saver = run, engine, state, saver
        self.newest = run.checkpoint
        self.restart_clock()

    def restart_clock(self) -> None:
        """Restarts the timer for `save_every_n_minutes`."""
        self._last_save = time.monotonic()

    @property
    def has_current_step(self) -> bool:
        return self.newest is not None and RunFolder.step_of(self.newest.name) == self._state.step

    def due(self, batch: Batch) -> tuple[bool, bool]:
        """Returns whether a checkpoint is due after this batch's step, and whether one will be due soon."""
        config, is_time, is_nearly_time = self._run.config, False, False
        if config.save_every_n_minutes:
            elapsed = (time.monotonic() - self._last_save) / (60 * config.save_every_n_minutes)
            is_time, is_nearly_time = self._run.group.any(elapsed > 1, elapsed > 0.8)  # the processes' clocks differ
        is_due = (
            is_multiple(batch.step, config.save_every_n_steps)
            or (batch.ends_epoch and is_multiple(batch.epoch + 1, config.save_every_n_epochs))
            or is_time
        )
        return is_due, is_nearly_time or is_multiple(batch.step + 1, config.save_every_n_steps)

    def save(self) -> None:
        """Saves the current step, unless it is already saved."""
        run, state, scale = self._run, self._state, self._engine.loss_scale
        if run.backend.only_traces or self.has_current_step:
            return
        state.loss_scale, state.steps_at_this_scale = scale.value, scale.good_steps
        state.inputs = run.inputs
        state.stream = run.batches.place(state.step)
        self.newest = self._saver.save_checkpoint(state)
        self.restart_clock()

    def restore_optimizer(self, checkpoint: Path) -> None:
        run, state, optimizer = self._run, self._state, self._engine.optimizer
        if state.is_finished:
            log.info("The run had finished training, so only its export is left.")
        elif state.optimizer is None:
            log.warning(
                f"{checkpoint} contains only the model. The data and the learning rate schedule continue from step "
                f"{state.step}, but the optimizer's state starts afresh."
            )
            state.optimizer_starts_after = state.step
        elif state.optimizer != optimizer.name:
            raise UserError(
                f"{checkpoint} has optimizer state for {state.optimizer}, not for {optimizer.name}. "
                "Resume with the same optimizer."
            )
        else:
            self._saver.stored_optimizer.load(checkpoint / RESUME_FOLDER)
            run.backend.flush()
        optimizer.starts_after = state.optimizer_starts_after * run.job.method.updates_per_step
        run.group.barrier()

    def is_intact(self, checkpoint: Path) -> bool:
        """Returns whether a checkpoint is undamaged on every node, since each node may have its own disk."""
        group = self._run.group
        return not group.any(group.is_disk_leader and bool(damage(checkpoint)))[0]

    def adopt(self, checkpoint: Path) -> None:
        """Copies a checkpoint from another output folder into this run's."""
        self._saver.adopt(checkpoint)


def is_multiple(number: int, period: int | None) -> bool:
    return period is not None and number % period == 0
