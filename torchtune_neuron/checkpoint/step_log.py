"""A run's JSONL logs, in which every line has the step that it belongs to."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtune_neuron.console import log
from torchtune_neuron.files import atomic_file, json_line

Line = dict[str, Any]


@dataclass(frozen=True)
class StepLog:
    file: Path

    def lines(self) -> Iterator[Line]:
        """The whole lines. A kill can cut the last one short, and a power cut can leave zeros in place of some."""
        if not self.file.is_file():
            return
        damaged = []
        with self.file.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    line = json.loads(text.rpartition(b"\0")[2])
                except (ValueError, RecursionError):
                    line = None
                if isinstance(line, dict) and type(line.get("step")) is int:
                    yield line
                elif text.endswith(b"\n") and text.strip():
                    damaged.append(number)
        if damaged:
            log.warning(f"{self.file} is damaged at line {damaged[0]}. Lines left out: {len(damaged):,}.")

    def append(self, lines: Iterable[Line]) -> None:
        with self.file.open("a", encoding="utf-8") as file:
            file.writelines(map(json_line, lines))

    def restart_after(self, step: int, checkpoint: Path | None = None) -> None:
        """Drops the lines after `step`, which a resumed run writes again.

        A run that resumes into a new folder takes the lines of the run that wrote `checkpoint`.
        """
        source = self if self.file.is_file() or not checkpoint else StepLog(checkpoint.parent / self.file.name)
        with atomic_file(self.file) as partial:
            StepLog(partial).append(line for line in source.lines() if line["step"] <= step)
