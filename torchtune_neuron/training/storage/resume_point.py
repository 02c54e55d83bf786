"""Agrees across processes on the checkpoint that a run resumes from, and fetches it from `remote_dir` if needed."""

from pathlib import Path

from torchtune_neuron.checkpoint.adapter import ADAPTER_CONFIG
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config import Config
from torchtune_neuron.training.storage import output
from torchtune_neuron.training.storage.checkpoints import Start, find_start
from torchtune_neuron.training.storage.mirror import Mirror
from torchtune_neuron.training.storage.result import state_of_finished_run
from torchtune_neuron.training.storage.state import TrainerState
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.host_group import HostGroup


def find_resume_point(config: Config, folder: RunFolder, group: HostGroup) -> tuple[Start, TrainerState | None]:
    """Returns where the run starts, and the state that was saved there. Every process must call this."""
    if url := config.remote_dir:
        _restore(config, Mirror(url, folder.path), folder.path, group)
    start = group.on_main(lambda: find_start(config, folder.path))
    if not (checkpoint := start.checkpoint):
        return start, None

    def read_state() -> TrainerState:
        return state_of_finished_run(RunFolder(checkpoint.parent)) if start.is_result else TrainerState.read(checkpoint)

    saved = group.on_main(read_state)
    if checkpoint.parent == folder.path and len(group.disk_leaders) > 1:
        assert url is not None  # without a remote_dir, all nodes share one disk
        _copy_to_every_disk(checkpoint, saved.run_id, Mirror(url, folder.path), group)
    if (checkpoint / ADAPTER_CONFIG).is_file() != bool(config.lora):
        raise UserError(f"{checkpoint} was saved {'without' if config.lora else 'with'} lora. Resume it the same way.")
    return start, saved


def _restore(config: Config, mirror: Mirror, folder: Path, group: HostGroup) -> None:
    """Updates each disk from the remote copy. Refuses a remote copy that belongs to another run."""
    if config.resume_from_checkpoint is not True:
        is_own = Path(str(config.resume_from_checkpoint)).expanduser().resolve().parent == folder
        group.on_main(mirror.require_same_run if is_own else mirror.refuse_another_run)
    elif group.is_disk_leader:
        lock = output.lock(folder)
        try:
            mirror.restore()
        finally:
            lock.release()
    group.barrier()


def _copy_to_every_disk(checkpoint: Path, run_id: str, mirror: Mirror, group: HostGroup) -> None:
    """Copies the first node's checkpoint to the other nodes, through `remote_dir`.

    The first node may have stopped before it finished uploading the checkpoint, and another node may be new.
    """

    def send() -> None:
        if not mirror.has_folder(checkpoint.name):
            mirror.claim(run_id)
            mirror.send(checkpoint)

    group.on_main(send)
    if group.is_disk_leader and not checkpoint.is_dir():
        mirror.fetch(checkpoint.name)
    group.barrier()
