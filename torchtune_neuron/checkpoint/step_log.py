"""A run's JSONL logs, in which every line has a `step` key."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.files import atomic_file, json_line

Line = dict[str, Any]


@dataclass(frozen=True)
class StepLog:
    file: Path

    def lines(self) -> Iterator[Line]:
        """Yields the intact lines. A kill can truncate the last line, and a power cut can replace lines with zeros."""
        if not self.file.is_file():
            return
        damaged = []
        with self.file.open("rb") as file:
            for number, text in enumerate(file, 1):
                try:
                    line = json.loads(text.rpartition(b"\0")[2])
                except (ValueError, RecursionError):
                    line = None
                is_whole = isinstance(line, dict) and type(line.get("step")) is int
                if b"\0" in text or (not is_whole and text.endswith(b"\n") and text.strip()):
                    damaged.append(number)
                if is_whole:
                    yield line
        if damaged:
            log.warning(f"{self.file} is damaged at line {damaged[0]}. Damaged lines left out: {len(damaged):,}.")

    def append(self, lines: Iterable[Line]) -> None:
        with self.file.open("ab") as file:
            file.writelines(map(_encoded, lines))

    def add_to_last(self, last: Line, values: Line) -> None:
        """Adds `values` to the file's last line, whose content is `last`. No other line is read or written."""
        old, new = _encoded(last), _encoded(last | values)
        self.file.touch()
        with self.file.open("r+b") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - len(old)))
            if file.read() == old:
                file.seek(start)
            file.write(new)
            file.truncate()

    def restart_after(self, step: int, source: "StepLog | None" = None) -> None:
        """Drops the lines after `step`. With a `source`, the lines up to `step` are copied from there."""
        source = source or self
        if source.file.is_file() or self.file.is_file():
            with atomic_file(self.file) as partial:
                StepLog(partial).append(line for line in source.lines() if line["step"] <= step)


def numbers(line: Line) -> dict[str, float]:
    """Returns the values of a line that are finite numbers."""
    return {
        name: value for name, value in line.items() if type(value) in (int, float) and abs(value) <= sys.float_info.max
    }


def _encoded(line: Line) -> bytes:
    return json_line(line).encode(errors="backslashreplace")  # half a surrogate pair becomes its JSON escape
