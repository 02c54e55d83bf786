"""Communication between a run's processes on the CPU: flags, small objects and barriers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtune_neuron.utils.errors import TuneError

Value = TypeVar("Value")
# The timeout must outlast any download or save. A process that dies closes its sockets, which ends the wait at once.
PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class HostGroup:
    rank: int = 0
    size: int = 1
    process_group: Any = None  # gloo, whatever the device
    # If the nodes do not share the output folder, these are the first rank on each disk, and the group of those ranks.
    disk_leaders: tuple[int, ...] = (0,)
    disk_leader_group: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_disk_leader(self) -> bool:
        """Whether this process makes, renames and removes the folders on its disk."""
        return self.rank in self.disk_leaders

    def twin(self, disk_leaders: tuple[int, ...] | None = None) -> "HostGroup":
        """Makes new gloo groups over the same ranks, for the thread that saves checkpoints. Every rank must call it."""
        if self.process_group is None:
            return self
        disk_leaders = disk_leaders or self.disk_leaders
        of_leaders = dist.new_group(list(disk_leaders), PATIENCE, "gloo") if len(disk_leaders) > 1 else None
        return HostGroup(self.rank, self.size, dist.new_group(None, PATIENCE, "gloo"), disk_leaders, of_leaders)

    def barrier(self) -> None:
        self.any(False)

    def any(self, *flags: bool) -> list[bool]:
        """Returns, for each flag, whether it is true in any process."""
        return [bool(count) for count in self.sum(torch.tensor(flags, dtype=torch.int32)).tolist()]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        if self.process_group is not None:
            dist.all_reduce(values, group=self.process_group)
        return values

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Runs a block in the main process first. It downloads and tokenizes, and the others find the cache filled."""
        if not self.is_main:
            self.on_main(lambda: None)
            yield
            return
        try:
            yield
        except TuneError as error:
            self.broadcast((None, error))
            raise
        self.broadcast((None, None))

    def on_main(self, function: Callable[[], Value]) -> Value:
        """Calls `function` in the main process. Every process gets its result, or raises its `TuneError`."""
        try:
            outcome: Any = (function(), None) if self.is_main else None
        except TuneError as error:
            outcome = None, error
        result, refusal = self.broadcast(outcome)
        if refusal:
            raise refusal
        return result

    def on_each(self, function: Callable[[], Value]) -> list[Value]:
        """Calls `function` in every process. Each gets all the results, or raises the first `TuneError`."""
        try:
            outcome: Any = function(), None
        except TuneError as error:
            outcome = None, error
        results, refusals = zip(*self.gather(outcome), strict=True)
        if refusal := next(filter(None, refusals), None):
            raise refusal
        return list(results)

    def gather(self, value: Value) -> list[Value]:
        """Returns every process's value, in rank order."""
        values = [value] * self.size
        if self.process_group is not None:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def broadcast(self, value: Value) -> Value:
        box = [value]
        if self.process_group is not None:
            dist.broadcast_object_list(box, src=0, group=self.process_group, device=torch.device("cpu"))
        return box[0]
