"""What happens between steps: logging, validation, saving, stopping and resuming."""

import signal
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from torchtune_neuron.checkpoint.folders import remove_folder
from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, RunFolder
from torchtune_neuron.data.steps import Batch
from torchtune_neuron.engine import Engine
from torchtune_neuron.engine.objectives import Objective
from torchtune_neuron.engine.step import LossScale, Per, Step
from torchtune_neuron.forest.packing import PackedBatch
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.optim.lr_schedule import lr_factor
from torchtune_neuron.training.metrics import Metrics
from torchtune_neuron.training.run import Run
from torchtune_neuron.training.saving import Saver
from torchtune_neuron.training.storage.checkpoints import damage, keeps_best
from torchtune_neuron.training.storage.result import Result, validation_at
from torchtune_neuron.training.storage.resuming import recorded
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.training.val_answers import ValidationAnswers
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import Stopped, UserError


class Trainer:
    def __init__(
        self,
        run: Run,
        model: TransformerDecoder,
        objective: Objective,
        per: Per = "token",
        *,
        validate: Callable[[Engine], dict[str, float]] | None = None,
    ) -> None:
        """`objective` serves validation. Its sums are divided by the step's trained tokens, or by its samples.

        A recipe that makes its own samples gives `validate` instead, which returns means, "loss" among them.
        """
        self._own_validation = validate
        self._run, self._objective, self._per, self._config = run, objective, per, run.config
        self.engine = engine = Engine(run.runtime, model)
        self._saver = Saver(engine, run.folder, run.background, run.mirror, run.batches.description)
        self._state = state = run.saved or TrainerState()
        if run.config.dtype == state.settings.get("dtype") == "fp16":
            engine.loss_scale = LossScale(state.loss_scale, state.steps_at_this_scale)
        kept_best = bool(
            state.settings.get("load_best_model_at_end")
            or (state.inputs and state.settings.get("early_stopping_patience"))  # which alone once kept no checkpoint
        )
        self._best_needs_measuring = bool(run.saved) and _has_other_validation(state, run)
        self._only_merges = bool(run.checkpoint) and not state.total_steps  # an `adapter/` without its `final/`
        state.settings, state.data, state.run_id = recorded(run.config), run.batches.fingerprint, run.id
        state.is_finished &= state.total_steps in (0, run.batches.total_steps)
        state.total_steps = run.batches.total_steps
        run.batches.seek(state.step, state.stream)
        self._answers = None if validate else ValidationAnswers(run, engine)
        self._newest = run.checkpoint
        self._logs_beside = run.checkpoint  # where the logs so far are, until the first loop has copied them
        self._loop: Callable[[], Generator[Step, None, None] | None] = lambda: None
        self._failure: Exception | None = None  # that a loop met after the recipe had left it
        if run.checkpoint:
            self._resume(run.checkpoint)
            if not (self._only_merges or run.backend.only_traces):
                self._resume_best(run.checkpoint, kept_best)

    def steps(self) -> Iterator[Step]:
        """The steps that remain. If a signal cuts one short, the last whole step is saved and the run ends."""
        self._leave_loop()
        loop = self._steps()
        self._loop = weakref.ref(loop)  # held, it would not notice a `break`
        return loop

    def _steps(self) -> Generator[Step, None, None]:
        run, state = self._run, self._state
        remaining = range(state.step + 1, state.total_steps + 1)
        if run.group.is_main and not run.backend.only_traces:
            run.folder.rewind_logs(state.step, self._logs_beside)
        self._logs_beside = None
        self._metrics = Metrics(run.folder, run.loggers, run.backend, remaining, is_main=run.group.is_main)
        self._last_save = time.monotonic()
        try:
            with run.signals.deferred():
                self._measure_best_again()
                if state.owes_validation:
                    self._validate()
                while state.step < state.total_steps and not (self._is_out_of_patience or state.is_finished):
                    batch, packed = self._next_batch()
                    step = self.engine.step(
                        packed,
                        number=batch.step,
                        lr_factor=lr_factor(self._config.lr_scheduler, batch.step, state.total_steps),
                        per=self._per,
                        should_stop=run.signals.agree_to_stop,
                    )
                    try:
                        yield step
                    except GeneratorExit:
                        self._record_last(step)
                        raise
                    if step.is_cut_short:
                        self._stop()
                    if step.results is None:
                        raise RuntimeError("Call step.update() before asking for the next step.")
                    if not step.overflowed:
                        self._after(step, batch)
                self._metrics.flush()
                run.background.wait()
        finally:
            self._metrics.close()

    def finish(self) -> None:
        """Writes `final/`, `adapter/` and the curves."""
        run, state = self._run, self._state
        self._leave_loop()
        run.batches.announce()
        if self._is_out_of_patience:
            log.info(f"Stopped early: validation has not improved since step {state.best_step}.")
        if fallbacks := run.backend.fallbacks():
            log.warning(f"These operators fell back to the CPU, which is slow: {', '.join(fallbacks)}")
        if run.backend.only_traces:
            return
        if run.data.validation and not self._only_merges and not self._validation_at(state.step):
            with run.signals.deferred():  # the recipe left its loop between two validations
                self._validate()
        try:
            self._metrics.draw_curves()
        except Exception as error:  # the run has not failed
            log.warning(f"curves.png could not be drawn: {error}")
        with run.signals.deferred():
            self._export()

    def _next_batch(self) -> tuple[Batch, PackedBatch]:
        """A stream may meet a bad row at any step. Every process does, so the steps before it can be saved."""
        try:
            batch = self._run.batches.batch(self._state.step + 1)
            return batch, self._run.training_batch(batch.samples)
        except UserError:
            if self._state.step:
                self._metrics.flush()
                self._save()
                self._run.background.wait()
            raise

    def _export(self) -> None:
        """Writes the final model.

        The last step stays in a checkpoint until the export is whole, so that a restart has only that to do.
        """
        run, state = self._run, self._state
        run.background.wait()
        step = state.step
        if not self._is_saved and not state.is_finished:
            state.is_finished = True
            self._save()
        last = run.folder.checkpoint(step)
        spare = last if state.is_finished and self._newest == last else None
        if self._only_merges:
            step = state.best_step or step
        elif keeps_best(self._config) and state.best_step is not None and state.best_step != step:
            step, best = state.best_step, run.folder.checkpoint(state.best_step)
            if not self._is_whole(best):
                raise UserError(_best_is_gone(best))
            log.info(f"The final model is that of step {step}, whose val_loss was the best.")
            run.runtime.load(self.engine.model, run.weights_in(best))
        validation = self._validation_at(step)
        if step == state.best_step and state.best_loss is not None and validation.get("val_loss") != state.best_loss:
            validation = {"val_loss": state.best_loss}  # it was measured again, or its line is lost
        result = Result(step, validation, run.id, run.inputs)
        self._saver.save_final(step, spare if step == state.step else None)
        if run.group.is_disk_leader:
            result.write(run.folder)
        self._saver.mirror(*run.folder.result_folders)
        if spare and run.group.is_disk_leader:
            remove_folder(spare)
        state.is_finished, self._newest = False, None if spare else self._newest

    def _record_last(self, step: Step) -> None:
        """Records the step at which the recipe left the loop.

        Python ignores what is raised here, so `finish` raises it.
        """
        try:
            if step.results is not None and not step.overflowed:
                self._state.step = step.number
                self._metrics.add(step)
            self._metrics.flush()
        except Exception as error:
            self._failure = error

    def _leave_loop(self) -> None:
        if loop := self._loop():
            loop.close()
        if self._failure:
            raise self._failure

    @property
    def _is_out_of_patience(self) -> bool:
        patience = self._config.early_stopping_patience
        return bool(patience and self._state.validations_since_best >= patience)

    @property
    def _is_saved(self) -> bool:
        """Whether the newest checkpoint is of the current step."""
        return self._newest is not None and RunFolder.step_of(self._newest.name) == self._state.step

    def _after(self, step: Step, batch: Batch) -> None:
        config, state, run = self._config, self._state, self._run
        state.step = number = step.number
        self._metrics.add(step)
        run.background.check()
        is_time, is_nearly_time = self._clock_says_save()
        saves = (
            _is_multiple(number, config.save_every_n_steps)
            or (batch.ends_epoch and _is_multiple(batch.epoch + 1, config.save_every_n_epochs))
            or is_time
        )
        state.owes_validation = bool(run.data.validation) and (
            batch.ends_epoch or number == state.total_steps or _is_multiple(number, config.run_val_every_n_steps)
        )
        exports = config.export_every_epoch and batch.ends_epoch and not run.backend.only_traces
        pauses = saves or state.owes_validation or exports
        if pauses or _is_multiple(number, config.log_every_n_steps):
            self._metrics.flush()
        if exports:
            self._saver.export_epoch(batch.epoch, number)
        if state.owes_validation:
            self._validate()
        if saves:
            self._save()
        elif (is_nearly_time or _is_multiple(number + 1, config.save_every_n_steps)) and not run.backend.only_traces:
            self._saver.expect_checkpoint()
        if pauses:
            self._metrics.restart_clock()

    def _clock_says_save(self) -> list[bool]:
        """Whether `save_every_n_minutes` have passed in any process, and whether most of them have."""
        if not (minutes := self._config.save_every_n_minutes):
            return [False, False]
        share = (time.monotonic() - self._last_save) / (60 * minutes)
        return self._run.group.any(share > 1, share > 0.8)

    def _measure(self, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        if self._own_validation:
            return self._own_validation(self.engine)
        return self.engine.evaluate(self._run.validation_batches(), self._objective, self._per, should_stop)

    def _measure_best_again(self) -> None:
        """A loss on other validation tokens does not compare with those to come."""
        run, state, model = self._run, self._state, self.engine.model
        is_due, self._best_needs_measuring = self._best_needs_measuring, False
        if not is_due or self._only_merges or not keeps_best(self._config) or state.best_step is None:
            return
        if self._is_whole(best := run.folder.checkpoint(state.best_step)):
            run.runtime.load(model, run.weights_in(best))
            means = self._measure(lambda: False)
            run.load_weights(model)
            assert means is not None
            state.best_loss = means["loss"]
            log.info(f"On today's validation tokens, step {state.best_step} has a val_loss of {state.best_loss:.4f}.")

    def _validate(self) -> None:
        run, state = self._run, self._state
        means = self._measure(run.signals.agree_to_stop)
        if means is None:
            self._stop()
            return
        values = {f"val_{name}": mean for name, mean in means.items()}
        self._metrics.add_validation(state.step, values)
        if self._answers:
            self._answers.answer(state.step)
        state.owes_validation = False
        state.validations_since_best += 1
        if values["val_loss"] < (float("inf") if state.best_loss is None else state.best_loss):
            state.best_step, state.best_loss = state.step, values["val_loss"]
            state.validations_since_best = 0
            if keeps_best(self._config):
                self._save()

    def _save(self) -> None:
        state = self._state
        if self._run.backend.only_traces or self._is_saved:
            return
        scale = self.engine.loss_scale
        state.loss_scale, state.steps_at_this_scale = scale.value, scale.good_steps
        state.inputs = self._run.inputs
        state.stream = self._run.batches.place(state.step)
        self._newest = self._saver.save_checkpoint(state)
        self._last_save = time.monotonic()

    def _stop(self) -> None:
        self._metrics.flush()
        step, number = self._state.step, self._run.signals.received or signal.SIGTERM
        if not step:
            raise Stopped("Stopped before the first step was whole, so there is nothing to save.", number)
        log.info(f"Asked to stop. Saving step {step}.")
        self._save()
        self._run.background.wait()
        self._run.batches.announce()
        folder = self._run.output_dir
        raise Stopped(
            f"Stopped after step {step}. To go on, add: output_dir={folder} resume_from_checkpoint=true", number
        )

    def _resume(self, checkpoint: Path) -> None:
        saved, current = self._state.optimizer, self.engine.optimizer.name
        if self._state.is_finished:
            log.info("The run had finished training, so only its export is left.")
        elif saved is None:
            log.warning(
                f"{checkpoint} holds only the model (save_only_model). The data and the schedule go on from step "
                f"{self._state.step}, but the optimizer's state is missing and starts afresh."
            )
            self._state.optimizer_starts_after = self._state.step
        elif saved != current:
            raise UserError(
                f"{checkpoint} holds the state of {saved}, not of {current}. Resume with the same optimizer."
            )
        else:
            self._saver.stored_optimizer.load(checkpoint / RESUME_FOLDER)
            self._run.backend.flush()
        self.engine.optimizer.starts_after = self._state.optimizer_starts_after * self._run.job.method.updates_per_step
        self._run.group.barrier()

    def _resume_best(self, checkpoint: Path, kept_best: bool) -> None:
        """Finds the best checkpoint so far. Where there is none to compare with, the search starts again here."""
        run, state = self._run, self._state
        if state.best_step is None:
            return
        best = run.folder.checkpoint(state.best_step)
        if run.changed:
            self._forget_best("The data or the model is not what the earlier validations measured")
        elif keeps_best(self._config) and not self._is_whole(best):
            earlier = checkpoint if state.best_step == state.step else checkpoint.parent / best.name
            if self._is_whole(earlier):
                self._saver.adopt(earlier)
            elif kept_best:
                log.warning(f"Unless a later step does better, the run will end with this: {_best_is_gone(best)}")
            else:
                self._forget_best(f"The saved run kept no checkpoint of its best step, {state.best_step}")

    def _forget_best(self, reason: str) -> None:
        run, state = self._run, self._state
        state.best_step, state.best_loss, state.validations_since_best = None, None, 0
        if keeps_best(self._config):
            log.warning(f"{reason}, so the best model is chosen from step {state.step} on.")
            state.owes_validation = True
            state.is_finished &= state.step >= state.total_steps
            if run.checkpoint and run.checkpoint.parent != run.output_dir:
                self._newest = None  # if this step proves the best, it is saved in the new folder

    def _is_whole(self, checkpoint: Path) -> bool:
        """On every node, since each may have a disk of its own."""
        group = self._run.group
        return not group.any(group.is_disk_leader and bool(damage(checkpoint)))[0]

    def _validation_at(self, step: int) -> dict[str, float]:
        return self._run.group.on_main(lambda: validation_at(self._run.folder, step))


def _has_other_validation(saved: TrainerState, run: Run) -> bool:
    """Whether the validation tokens differ from the saved run's. Without its digests, the training tokens tell."""
    if not saved.inputs:
        return saved.data != run.batches.fingerprint
    return saved.inputs.get("dataset_val samples") != run.inputs.get("dataset_val samples")


def _best_is_gone(best: Path) -> str:
    return (
        f"{best} had the best val_loss, and is gone or damaged. Restore it and resume. Or take the last model instead: "
        "resume_from_checkpoint=true load_best_model_at_end=false early_stopping_patience=null"
    )


def _is_multiple(number: int, period: int | None) -> bool:
    return period is not None and number % period == 0
