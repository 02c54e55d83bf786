"""Writes a run's checkpoints and its final model, and copies them to `remote_dir`."""

import copy
import os
import shutil
from functools import cached_property
from pathlib import Path

from torchtune_neuron.checkpoint.folders import atomic_folder, complete_from_other_disks, is_own_file, remove_folder
from torchtune_neuron.checkpoint.run_folder import RESUME_FOLDER, RunFolder
from torchtune_neuron.checkpoint.weight_map import Shard
from torchtune_neuron.engine import Engine
from torchtune_neuron.optim.stored import StoredOptimizer
from torchtune_neuron.training.storage.background import Background, HostCopies
from torchtune_neuron.training.storage.checkpoints import keeps_best, keeps_last_step
from torchtune_neuron.training.storage.mirror import Mirror
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.host_group import HostGroup


class Saver:
    def __init__(
        self, engine: Engine, folder: RunFolder, background: Background, mirror: Mirror | None, trained_on: str
    ) -> None:
        """`trained_on` describes the data for the model card, as in "1,200 samples"."""
        runtime = engine.runtime
        backend, memory = runtime.backend, runtime.plan.memory
        self._job, self._config, self._group = runtime.job, runtime.config, runtime.group
        self._writer, self._optimizer_name = engine.writer, engine.optimizer.name
        self._folder, self._background, self._mirror, self._trained_on = folder, background, mirror, trained_on
        self._merges = bool(self._config.lora and self._config.lora.merge)
        self._copies = HostCopies(backend, 0 if backend.has_own_memory else memory.gradients + memory.activations)
        self._has_preallocated = False
        self.stored_optimizer = StoredOptimizer(engine.optimizer, runtime.placement, engine.writer.weight_map)
        if backend.offloads_well and self._config.save_in_background and not self._may_copy(self._writer.shards()):
            log.info(
                "Host memory cannot hold a copy of a checkpoint, so training will pause while each one is written."
            )

    def preallocate_buffers(self) -> None:
        """Allocates the first save's host buffers in the background, which takes ten times as long as filling them."""
        if self._has_preallocated:
            return
        self._has_preallocated, shards = True, dict(self._writer.shards())
        if self._may_copy(shards):
            if not self._config.save_only_model:
                self.stored_optimizer.snapshot(shards.setdefault)
            self._background.start(then=lambda: self._copies.allocate(shards))

    def _may_copy(self, weights: dict[str, Shard]) -> bool:
        sizes = [shard.values.nbytes for shard in weights.values() if shard.is_primary]
        lacks_memory = not self._copies.can_hold(sizes if self._config.save_only_model else sizes * 3)
        return self._config.save_in_background and not self._group.any(lacks_memory)[0]

    def save_checkpoint(self, state: TrainerState) -> Path:
        """Writes `step_N/`, with the weights in the dtype that they are trained in, so that a resume is exact.

        If host memory can hold a copy, this returns once the copy is made, and a background thread writes the files.
        """
        self._background.wait()
        config, folder, state = self._config, self._folder.checkpoint(state.step), copy.deepcopy(state)
        is_spare = state.is_finished and not keeps_last_step(config)  # it is deleted after the export
        state.optimizer = None if config.save_only_model or is_spare else self._optimizer_name
        shards = self._writer.shards()
        in_background = not state.is_finished and self._may_copy(shards)
        keep = self._copies.keep if in_background else lambda name, shard: shard
        shards = {name: keep(name, shard) for name, shard in shards.items()}
        write_optimizer = self.stored_optimizer.snapshot(keep) if state.optimizer else None
        group = self._background_group if in_background else self._group

        def write() -> None:
            with atomic_folder(folder, group) as partial:
                self._writer.write(partial, self._summary(state.step), as_trained=True, shards=shards)
                (partial / RESUME_FOLDER).mkdir(exist_ok=True)
                if write_optimizer:
                    write_optimizer(partial / RESUME_FOLDER, group.is_main)
                if group.is_main:
                    state.write(partial)

        def prune_and_mirror() -> None:
            best = state.best_step if keeps_best(config) else None
            if group.is_disk_leader and config.keep_last_n:
                for step, old in list(self._folder.checkpoints().items())[: -config.keep_last_n]:
                    if step != best and (old / RESUME_FOLDER).is_dir() and not old.is_symlink():
                        remove_folder(old)
            log.info(f"Saved {folder}")
            if self._mirror:
                self._mirror.send(folder)
                self._mirror.prune(state.step, config.keep_last_n, best)

        if in_background:
            self._background.start(write=write, then=prune_and_mirror)
            return folder
        write()
        if not is_spare:
            self._background.start(then=prune_and_mirror)
            if not self._mirror:
                self._background.wait()
        return folder

    def adopt(self, checkpoint: Path) -> None:
        """Copies a checkpoint from another output folder, so that this run no longer depends on that folder."""
        own = self._folder.path / checkpoint.name
        with atomic_folder(own, self._group) as partial:
            if self._group.is_main:
                shutil.copytree(checkpoint, partial, copy_function=_link_or_copy, dirs_exist_ok=True)
        self.mirror(own)

    def mirror(self, *folders: Path) -> None:
        """Copies the run's logs and configs to `remote_dir`, if it is set, along with any of `folders` that exist."""
        self._background.wait()
        self._group.on_main(lambda: self._mirror.send(*filter(Path.is_dir, folders)) if self._mirror else None)

    @cached_property
    def _background_group(self) -> HostGroup:
        return self._group.twin()

    def export_epoch(self, epoch: int, step: int) -> None:
        """Writes `epoch_N/` as torchtune does, with the adapter and the merged model in one folder."""
        folder = self._folder.epoch_export(epoch)
        with atomic_folder(folder, self._group) as partial:
            self._writer.write(partial, self._summary(step))
            if self._merges:
                self._group.barrier()
                complete_from_other_disks(partial, self._group)
                self._group.barrier()
                self._writer.write_merged(partial, partial, self._summary(step))
        self.mirror(folder)

    def save_final(self, step: int, spare: Path | None = None, *, keeps_scores: bool = False) -> None:
        """Writes `adapter/` and `final/`. `spare` is a checkpoint of the same weights, whose files may be linked."""
        writer, is_adapter, summary = self._writer, self._job.regime == "lora", self._summary(step)
        first = self._folder.adapter if is_adapter else self._folder.final
        self._folder.result_file.unlink(missing_ok=True)
        if not keeps_scores:  # they describe the old model
            self._folder.scores_file.unlink(missing_ok=True)
        with atomic_folder(first, self._group) as partial:
            is_same = (is_adapter or writer.exports_as_trained) and len(self._group.disk_leaders) == 1
            if self._group.on_main(lambda: bool(spare and is_same and _link_weights(spare, partial))):
                writer.write_sidecars(partial, writer.final_dtype, summary)
            else:
                writer.write(partial, summary)
        log.info(f"Saved {first}" + (f", which needs the base model {self._job.base.name}" if is_adapter else ""))
        if self._merges:
            with atomic_folder(self._folder.final, self._group) as partial:
                error = writer.write_merged(partial, first, summary)
            rounding = f" Rounding changed the merged weights by {error:.2%}." if error else ""
            log.info(f"Saved {self._folder.final}, with the adapter merged in.{rounding}")

    def _summary(self, step: int) -> str:
        how = {"full": "Finetuned", "lora": "Finetuned with LoRA", "scratch": "Trained from scratch"}[self._job.regime]
        return f"{how} for {step:,} steps on {self._trained_on}, by torchtune-neuron."


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _link_weights(source: Path, target: Path) -> bool:
    """Hard-links the weight files into `target`. Returns False if the file system does not allow it."""
    files = [file for file in source.glob("*.safetensors*") if is_own_file(file.name)]
    try:
        for file in files:
            os.link(file, target / file.name)
    except OSError:
        for file in files:
            (target / file.name).unlink(missing_ok=True)
        return False
    return True
