"""The checks that the first save fits on the disk and in host memory."""

import errno
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.support.running import train
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.weight_map import Shard
from torchtune_neuron.training.storage.background import HostCopies

SIZE = 1100  # which torch would pin as 2,048 bytes


def test_a_disk_without_room_for_the_first_timed_save_is_refused(model_of, chats, tmp_path, monkeypatch):
    size = (model_of() / "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 3 * size))
    job = {"model": model_of(), "dataset": chats, "max_steps": 1}
    with pytest.raises(UserError, match=r"first checkpoint \(due after 30 minutes.*save_every_n_minutes=null"):
        train(tmp_path / "run", **job)
    assert train(tmp_path / "run", **job, save_every_n_minutes=None)


def test_a_full_temporary_folder_is_reported_with_its_remedy(model_of, chats, tmp_path, monkeypatch):
    def copy_to_a_full_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = model_of()
    monkeypatch.setattr(shutil, "copyfile", copy_to_a_full_disk)
    with pytest.raises(UserError, match=r"No space left on device.*TMPDIR"):
        train(tmp_path / "run", model=model, dataset=chats, max_steps=1)


@pytest.mark.parametrize(
    ("room", "can_pin", "taken"), [(3 * 2048, True, 3 * 2048), (3 * 2048, False, 3 * SIZE), (4000, True, 3 * SIZE)]
)
def test_host_copies_use_no_more_memory_than_was_checked_for(monkeypatch, room, can_pin, taken):
    empty, blocks = torch.empty, []

    def allocate(shape, pin_memory=False, **options):
        if pin_memory and not can_pin:
            raise RuntimeError("out of memory")
        blocks.append(2048 if pin_memory else SIZE)
        return empty(shape, **options)

    shards = {name: Shard.whole(torch.ones(SIZE, dtype=torch.uint8)) for name in "abc"}
    monkeypatch.setattr(HostCopies, "has_room", lambda self, size: size <= room)
    monkeypatch.setattr(torch, "empty", allocate)
    copies = HostCopies(SimpleNamespace(offloads_well=True), 0)
    assert not copies.can_hold([SIZE] * 6)
    assert copies.can_hold([SIZE] * 3)
    assert all(copies.keep(name, shard).values.equal(shard.values) for name, shard in shards.items())
    assert sum(blocks) == taken
