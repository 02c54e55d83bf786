"""Tracks the step with the lowest validation loss, for early stopping and `load_best_model_at_end`."""

import math
from collections.abc import Callable
from pathlib import Path

from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.training.checkpointing import Checkpoints
from torchtune_neuron.training.run import Run
from torchtune_neuron.training.storage.checkpoints import keeps_best
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError


class BestModel:
    """Maintains the `best_` fields of a trainer's state. Every process must make the same calls."""

    def __init__(self, run: Run, model: TransformerDecoder, state: TrainerState, checkpoints: Checkpoints) -> None:
        """`state` must still have the saved run's settings, which are compared with this run's."""
        self._run, self._model, self._state, self._checkpoints = run, model, state, checkpoints
        self._keeps_best = keeps_best(run.config)
        # In the releases that recorded no `inputs`, early stopping alone did not keep the best checkpoint.
        self._saved_run_kept_best = bool(
            state.settings.get("load_best_model_at_end")
            or (state.inputs and state.settings.get("early_stopping_patience"))
        )
        self._is_loss_stale = bool(run.saved) and _validation_changed(state, run)

    @property
    def is_out_of_patience(self) -> bool:
        patience = self._run.config.early_stopping_patience
        return bool(patience and self._state.validations_since_best >= patience)

    def record(self, val_loss: float, *, tries_patience: bool) -> None:
        """Records a validation of the current step, and saves a checkpoint if a new best model must be kept."""
        state = self._state
        if tries_patience:
            state.validations_since_best += 1
        if val_loss < (math.inf if state.best_loss is None else state.best_loss):
            state.best_step, state.best_loss, state.validations_since_best = state.step, val_loss, 0
            if self._keeps_best:
                self._checkpoints.save()

    def resume(self, checkpoint: Path) -> None:
        """Finds the saved run's best checkpoint. If there is none to compare with, the search restarts at this step."""
        run, state, checkpoints = self._run, self._state, self._checkpoints
        if state.best_step is None:
            return
        best = run.folder.checkpoint(state.best_step)
        if run.changed:
            self._forget("The data or the model changed after the earlier validations")
        elif self._keeps_best and not checkpoints.is_intact(best):
            earlier = checkpoint if state.best_step == state.step else checkpoint.parent / best.name
            if checkpoints.is_intact(earlier):
                checkpoints.adopt(earlier)
            elif self._saved_run_kept_best:
                log.warning(f"Unless a later step does better, the run will end with this error: {_best_is_gone(best)}")
            else:
                self._forget(f"The saved run kept no checkpoint of its best step, {state.best_step}")

    def refresh_loss(self, measure: Callable[[], dict[str, float] | None]) -> None:
        """Validates the best checkpoint again if the validation tokens changed, so that later losses compare to it."""
        run, state = self._run, self._state
        is_stale, self._is_loss_stale = self._is_loss_stale, False
        if not (is_stale and self._keeps_best) or state.best_step is None:
            return
        if self._checkpoints.is_intact(best := run.folder.checkpoint(state.best_step)):
            run.runtime.load(self._model, run.weights_in(best))
            means = measure()
            run.load_weights(self._model)
            assert means is not None
            state.best_loss = means["loss"]
            log.info(f"On the new validation tokens, step {state.best_step} has a val_loss of {state.best_loss:.4f}.")

    def load_for_export(self) -> int:
        """Loads the best checkpoint's weights if they are to be the final model. Returns the final model's step."""
        run, state = self._run, self._state
        if not self._keeps_best or state.best_step is None or state.best_step == state.step:
            return state.step
        best = run.folder.checkpoint(state.best_step)
        if not self._checkpoints.is_intact(best):
            raise UserError(_best_is_gone(best))
        log.info(f"The final model is that of step {state.best_step}, which had the lowest val_loss.")
        run.runtime.load(self._model, run.weights_in(best))
        return state.best_step

    def _forget(self, reason: str) -> None:
        run, state = self._run, self._state
        state.best_step, state.best_loss, state.validations_since_best = None, None, 0
        if self._keeps_best:
            log.warning(f"{reason}, so the best model is chosen from step {state.step} on.")
            state.owes_validation = True
            state.is_finished &= state.step >= state.total_steps
            if run.checkpoint and run.checkpoint.parent != run.output_dir:
                self._checkpoints.newest = None  # so that this step is saved in the new folder if it is the best


def _validation_changed(saved: TrainerState, run: Run) -> bool:
    """Returns whether the validation tokens differ from the saved run's."""
    if not saved.inputs:  # an older checkpoint has a fingerprint of the training tokens only
        return saved.data != run.batches.fingerprint
    return saved.inputs.get("dataset_val samples") != run.inputs.get("dataset_val samples")


def _best_is_gone(best: Path) -> str:
    return (
        f"{best} had the best val_loss, and is gone or damaged. Restore it and resume. Or take the last model instead: "
        "resume_from_checkpoint=true load_best_model_at_end=false early_stopping_patience=null"
    )
