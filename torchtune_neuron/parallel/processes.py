"""Connects the processes of a run, and ends them all when one fails."""

import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist

from torchtune_neuron.backends import Backend
from torchtune_neuron.utils.child import report_to_parent
from torchtune_neuron.utils.errors import Stopped, TuneError, printable
from torchtune_neuron.utils.host_group import PATIENCE, HostGroup
from torchtune_neuron.utils.redaction import hide

_POLL_SECONDS = 0.25
_FAILURES, _CAUSE = "failures", "cause"
_guest_numbers = itertools.count()


def is_worker() -> bool:
    """Whether a launcher started this process for one device. In a pod without LOCAL_RANK, RANK numbers the node."""
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def guest_process_group(backend: Backend) -> Iterator[None]:
    """Under a launcher, creates the process group and destroys it afterwards.

    `joined` then finds an existing group, so a failure raises in the caller and does not end its process.
    """
    if dist.is_initialized() or not is_worker():
        yield
        return
    backend.require()
    backend.configure_environment(1)
    # A launcher's store outlives the group. A new prefix keeps the next group from reading this one's addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"torchtune_neuron/{next(_guest_numbers)}", store)
    backend.start(with_process_group=True, store=store, rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        forget_meshes()


def forget_meshes() -> None:
    """Clears DTensor's caches. They treat equal meshes as one, so a later run would get destroyed groups."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import DTensor

        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()  # since torch 2.10


@contextmanager
def joined(backend: Backend, *, distributed: bool) -> Iterator[HostGroup]:
    """Starts the device and joins the other processes. If a process group exists, its creator handles failures."""
    creates_group = distributed and {"RANK", "WORLD_SIZE"} <= os.environ.keys() and not dist.is_initialized()
    backend.require()
    backend.configure_environment(1)
    backend.start(with_process_group=creates_group)
    if not (distributed and dist.is_initialized()):
        yield HostGroup()
        return
    host = None if dist.get_backend() == "fake" else dist.new_group(backend="gloo", timeout=PATIENCE)
    group = HostGroup(dist.get_rank(), dist.get_world_size(), host)
    if not creates_group:
        try:
            yield group
        finally:
            if host is not None:
                dist.destroy_process_group(host)
        return
    with _Watchdog(group):
        yield group
    dist.destroy_process_group()


class _Watchdog:
    """Ends all processes when one fails.

    The first process to fail prints the cause. The others, which may be stuck in a collective, exit silently.
    """

    def __init__(self, group: HostGroup) -> None:
        self._group, self._node = group, os.environ.get("GROUP_RANK", "0")
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"torchtune_neuron/{attempt}", dist.distributed_c10d._get_default_store())
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None or isinstance(error, Stopped):
                # A barrier has no tensors. A gloo thread that frees a tensor while Python exits aborts the process.
                dist.barrier(self._group.process_group)
        except RuntimeError as lost:
            error = lost
        self._done.set()
        self._thread.join()
        if error is not None:
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        has_message = isinstance(error, TuneError)
        status = error.exit_status if isinstance(error, TuneError) else 1
        cause = (
            f"error: {error}"
            if has_message
            else printable(hide(f"rank {self._group.rank} failed:\n{''.join(traceback.format_exception(error))}"))
        )
        try:
            if self._store.add(_FAILURES, 1) > 1:
                self._follow()
            if has_message:
                report_to_parent(str(error))
            print(cause, file=sys.stderr, flush=True)
            self._store.set(_CAUSE, f"{status} {self._node} {cause}")
            # The store is on the first node, and must stay up until the other nodes have polled it.
            time.sleep(2 * _POLL_SECONDS)
        except dist.DistError:
            print(cause, file=sys.stderr, flush=True)
        os._exit(status)  # a clean exit would wait for collectives that never end

    def _watch(self) -> None:
        try:
            while not self._done.wait(_POLL_SECONDS):
                if self._store.check([_CAUSE]):
                    self._follow()
        except dist.DistError:
            if not self._done.wait(5):
                print(
                    "error: The first node is no longer reachable, so this node stops too.", file=sys.stderr, flush=True
                )
                os._exit(1)

    def _follow(self) -> NoReturn:
        status, node, cause = self._store.get(_CAUSE).decode().split(" ", 2)
        if node != self._node and os.environ.get("LOCAL_RANK") == "0":
            print(cause, file=sys.stderr, flush=True)
        os._exit(int(status))
