"""A run that offloads takes its share of the host's cores."""

import socket
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support.fake_cluster import first_run
from torchtune_neuron.engine import host

ALL = range(64)


@pytest.fixture
def threads(monkeypatch, tmp_path):
    """A worker with one thread, on a host with 32 cores of two hardware threads each."""
    counts = [1]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 64 if logical else 32)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: list(ALL), raising=False)
    monkeypatch.setattr(host, "_CONTAINER_QUOTA", tmp_path / "cpu.max")
    return counts


@pytest.mark.parametrize(
    ("bound_to", "quota", "expected"),
    [
        ([ALL] * 4, "max 100000", 8),
        ([ALL] * 4, "1200000 100000", 3),
        ([ALL] * 4, "50000 100000", 1),
        ([range(8)] * 4, "max 100000", 2),
        ([range(6), range(6, 12)], "max 100000", 6),
    ],
    ids=["free", "a container", "half a core", "all bound to the same cores", "each bound to its own"],
)
def test_the_workers_of_a_host_divide_its_cores(threads, monkeypatch, tmp_path, bound_to, quota, expected):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: list(bound_to[0]))
    others = [(socket.gethostname(), set(cores)) for cores in bound_to[1:]] + [("another host", set(ALL))]
    host.use_host_cores(SimpleNamespace(gather=lambda own: [own, *others]))
    assert threads[-1] == expected


@pytest.mark.parametrize(("offloads", "given", "expected"), [(True, 1, 16), (True, 3, 3), (False, 1, 1)])
def test_only_an_offloading_run_replaces_one_thread(threads, model_of, chats, tmp_path, offloads, given, expected):
    threads.append(given)
    with first_run(tmp_path / "run", 2, model=model_of(), dataset=chats, device="cuda", parallel__cpu_offload=offloads):
        assert threads[-1] == expected
