"""Runs a Python module, such as `tune` itself, in a child process, which reports why it failed through a file."""

import codecs
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

TUNE = "torchtune_neuron"
_REPORTS_VARIABLE = "TORCHTUNE_NEURON_FAILURES"  # the path of that file. The child's own workers inherit it.


def report_to_parent(message: str) -> None:
    """Reports a failure to the `Child` that started this process. Does nothing if no `Child` started it."""
    if path := os.environ.get(_REPORTS_VARIABLE):
        with suppress(OSError), open(path, "ab", buffering=0) as file:  # the parent may be gone, or the disk full
            file.write(json.dumps(message).encode() + b"\n")


class Child:
    """A context manager that starts `python -m MODULE ARGUMENTS`.

    The child's standard error goes to `on_stderr` if that is given, and otherwise to this process's standard error.
    `variables` are added to its environment.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        *,
        on_stderr: Callable[[str], object] | None = None,
        variables: dict[str, str] | None = None,
    ) -> None:
        self._command = [sys.executable, "-m", module, *arguments]
        self._on_stderr, self._variables = on_stderr, variables or {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._reports = Path(stack.enter_context(tempfile.TemporaryDirectory()), "failures")
            self._reports.touch()
            variables = os.environ | self._variables | {_REPORTS_VARIABLE: str(self._reports)}
            stderr = subprocess.PIPE if self._on_stderr else None
            self._process = stack.enter_context(subprocess.Popen(self._command, stderr=stderr, env=variables))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def wait(self) -> int:
        """Returns the exit status. On Ctrl-C it stops the child, lets it save, and then raises."""
        try:
            return self._relay_until_exit()
        except KeyboardInterrupt:
            self.stop()
            self._relay_until_exit()
            raise

    def stop(self) -> None:
        """Sends SIGTERM. A training run saves its last completed step before it exits."""
        self._process.terminate()

    def failures(self) -> list[str]:
        """Returns the messages that the child and its workers passed to `report_to_parent`, oldest first."""
        messages = []
        for line in self._reports.read_bytes().splitlines():
            with suppress(ValueError):  # a process may be killed while it writes
                messages.append(json.loads(line))
        return messages

    def _relay_until_exit(self) -> int:
        if self._on_stderr and self._process.stderr:
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a read may end inside a character
            while chunk := os.read(self._process.stderr.fileno(), 1 << 16):
                self._on_stderr(decoder.decode(chunk))
        return self._process.wait()
