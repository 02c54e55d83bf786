"""The disk cache of a frozen tower's outputs: its budget, damage, and several writers."""

from concurrent.futures import ThreadPoolExecutor

import torch

from torchtune_neuron.engine.tensor_cache import TensorCache

SHAPE, FILE_BYTES = (5, 10), 104


def tensor(number):
    return torch.full(SHAPE, float(number), dtype=torch.bfloat16)


def fill(cache, numbers):
    for number in numbers:
        cache.put(str(number), tensor(number))


def stored(folder):
    return sorted(int(path.stem) for path in folder.glob("*.bin"))


def test_a_full_cache_keeps_what_this_run_uses_and_deletes_the_rest_oldest_first(tmp_path, caplog):
    fill(TensorCache(tmp_path, 4 * FILE_BYTES), range(6))
    assert stored(tmp_path) == [0, 1, 2, 3]
    assert caplog.text.count("vision.cache_gib") == 1
    later = TensorCache(tmp_path, 4 * FILE_BYTES)
    assert torch.equal(later.get("0", SHAPE, torch.bfloat16), tensor(0))
    fill(later, [7])
    assert stored(tmp_path) == [0, 2, 3, 7]
    fill(later, range(8, 12))
    assert stored(tmp_path) == [0, 7, 8, 9]


def test_a_file_that_a_crash_damaged_is_a_miss_and_is_replaced(tmp_path):
    cache = TensorCache(tmp_path, 3 * FILE_BYTES)
    fill(cache, range(1, 4))
    whole = (tmp_path / "1.bin").read_bytes()
    for name, content in {"1.bin": whole[:50], "2.bin": bytes(len(whole)), "3.bin": b"", "size": b""}.items():
        (tmp_path / name).write_bytes(content)
    assert [cache.get(name, SHAPE, torch.bfloat16) for name in "1234"] == [None] * 4
    fill(cache, range(1, 4))
    assert all(torch.equal(cache.get(str(number), SHAPE, torch.bfloat16), tensor(number)) for number in range(1, 4))


def test_several_writers_share_one_budget(tmp_path):
    caches = [TensorCache(tmp_path, 10 * FILE_BYTES) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, caches, (range(start, start + 8) for start in range(0, 16, 4))))
    assert len(stored(tmp_path)) == 10
    assert all(torch.equal(caches[0].get(str(n), SHAPE, torch.bfloat16), tensor(n)) for n in stored(tmp_path))


def test_it_stops_without_failing_if_the_folder_is_unusable_or_the_run_needs_the_disk(tmp_path, caplog):
    (tmp_path / "file").touch()
    fill(TensorCache(tmp_path / "file", 1000), [1])
    assert "cannot be written to" in caplog.text
    cache = TensorCache(tmp_path, 1000)
    cache.reserved = 1 << 60
    fill(cache, [1])
    assert "no space to spare" in caplog.text
    assert not stored(tmp_path)
